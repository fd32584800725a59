"""Turn Q and U into points for the mixture, by projecting each pixel on its own direction."""
