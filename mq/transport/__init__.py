"""Addresses, keys, sockets, the event loop of a broker process, and the request tracker."""
