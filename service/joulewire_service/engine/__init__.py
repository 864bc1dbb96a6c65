"""What a worker does with a job. The server process imports only `config` from here."""
