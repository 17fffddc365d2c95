"""Model folders: finding, loading, saving and exporting them."""
