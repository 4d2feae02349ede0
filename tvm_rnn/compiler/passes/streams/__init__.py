"""Makes a model of a whole sequence into one of a chunk, with states for all that it needs of earlier chunks."""
