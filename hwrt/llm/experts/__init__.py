"""Run a mixture of experts with only some of its experts on the device."""
