"""Runs the site's own check scripts, such as NHC."""
