"""What Ray has under `ray.tune` beyond the modules of `raylite.tune` and their aliases."""
