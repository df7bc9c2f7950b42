//! TLS, and what SASL needs from outside the process, for every kind of connection.
