"""How each operator runs: packing, tiles, loops and intrinsics. Nothing here knows any framework."""
