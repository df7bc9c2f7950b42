//! Tests of the SASL settings.
