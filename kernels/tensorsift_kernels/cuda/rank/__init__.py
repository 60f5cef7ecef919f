"""Selection, sorting and scoring on the GPU."""
