"""The compiled step loop, action sampling, and one collector for each kind of rule."""
