"""What a run would cost, and which settings make it fit, from the data and the backbone's config alone."""
