"""The result store. The only user of Zarr."""
