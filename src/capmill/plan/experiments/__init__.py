"""From the names in a config to the settings that they stand for."""
