"""Parts of training that know no particular network."""
