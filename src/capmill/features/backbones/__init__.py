"""One file for each family of backbones; capmill.settings.registry names them."""
