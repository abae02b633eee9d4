"""The device and the precision, and several processes under torchrun."""
