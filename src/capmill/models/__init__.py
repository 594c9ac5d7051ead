"""The captioning networks, behind one interface."""
