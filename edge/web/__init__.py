"""The cab page, the label pages, and the page that flashes for `edge calibrate`."""
