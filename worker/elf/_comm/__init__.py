"""Process groups that can be broken and rebuilt, and the collectives on them."""
