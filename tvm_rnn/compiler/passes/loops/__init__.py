"""Takes loops apart: cells go to the recurrent core, and what needs no state goes before or after."""
