//! The client's end of a TLS connection.
//!
//! It offers one version and one cipher, so every broker does the same work.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use crate::Result;
use crate::connection::connect;

/// Left to itself, rustls makes a system call for every 4 KiB.
const READ_BYTES: usize = 256 << 10;

#[derive(Args)]
pub struct Listener {
    /// The TLS listener of a cluster of one.
    #[arg(long = "tls")]
    address: SocketAddr,
    /// The PEM certificate of the authority that signed the broker's.
    #[arg(long)]
    authority: PathBuf,
}

pub struct Session {
    connection: ClientConnection,
    socket: BufReader<TcpStream>,
}

impl Listener {
    pub fn connect(&self) -> Result<Session> {
        let authority = CertificateDer::from_pem_file(&self.authority)
            .map_err(|error| format!("cannot read {}: {error}", self.authority.display()))?;
        let mut roots = RootCertStore::empty();
        roots.add(authority)?;
        #[expect(deprecated, reason = "it lacks only post-quantum key exchange, and the handshake is not timed")]
        let provider = ring::default_provider();
        let cipher_suites = vec![ring::cipher_suite::TLS13_AES_256_GCM_SHA384];
        let config = ClientConfig::builder_with_provider(Arc::new(CryptoProvider { cipher_suites, ..provider }))
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut connection = ClientConnection::new(Arc::new(config), self.address.ip().into())?;
        let mut socket = connect(self.address)?;
        while connection.is_handshaking() {
            connection.complete_io(&mut socket)?;
        }
        Ok(Session { connection, socket: BufReader::with_capacity(READ_BYTES, socket) })
    }
}

impl Session {
    pub fn send(&mut self, frame: &[u8]) -> Result<()> {
        let mut stream = rustls::Stream::new(&mut self.connection, self.socket.get_mut());
        stream.write_all(frame)?;
        Ok(stream.flush()?)
    }
}

impl crate::skim::Source for Session {
    fn receive(&mut self, buffer: &mut [u8], discard: bool) -> Result<usize> {
        while self.connection.wants_read() {
            if self.connection.read_tls(&mut self.socket)? == 0 {
                return Ok(0);
            }
            self.connection.process_new_packets()?;
        }
        let mut reader = self.connection.reader();
        let plaintext = reader.fill_buf()?;
        let bytes = plaintext.len().min(buffer.len());
        if !discard {
            buffer[..bytes].copy_from_slice(&plaintext[..bytes]);
        }
        reader.consume(bytes);
        Ok(bytes)
    }
}
