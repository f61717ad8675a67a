"""The step loop, the runner and sampling."""
