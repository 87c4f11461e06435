"""Networks for images, sets, graphs and messages, written on the public protocol."""
