"""Running a model: sessions, feeds, images, pixels and calibration samples."""
