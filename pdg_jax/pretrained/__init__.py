"""Other libraries' ViT weights as ours: `sources` reads them, `translate` maps them, `weights` keeps them."""
