"""Exits with 0 if the server in this container is ready."""

import http.client
import os
import ssl
import sys

port = int(os.environ.get("JOULEWIRE_LISTEN_PORT") or 8470)
if os.environ.get("JOULEWIRE_SSL_CERTFILE"):
    # The certificate names the host as its users know it, and nothing secret is sent.
    unverified = ssl._create_unverified_context()
    connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=4, context=unverified)
else:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=4)
connection.request("GET", "/health/ready")
sys.exit(connection.getresponse().status != 200)
