"""Other libraries' ViT weights as ours: `sources` reads them, `naming` and `translate` map them, `weights` keeps them."""
