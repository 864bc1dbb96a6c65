"""Programs in, graphs out."""
