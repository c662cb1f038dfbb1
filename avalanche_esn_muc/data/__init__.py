"""Image decoding, preprocessing, samplers, loaders and the token cache."""
