//! The places of connections that have yet to show who they are, which are apart from those of nodes.
//!
//! A new connection always gets one. It takes that of the oldest from the address that holds most, so a flood from
//! one host pushes out only its own.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

const PLACES: usize = 128;
/// How long a newcomer waits for the thread of the connection that it pushed out to end.
const EVICTION_MAX: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Lobby {
    /// Oldest first.
    guests: Mutex<Vec<Arc<Guest>>>,
    left: Condvar,
}

struct Guest {
    address: IpAddr,
    socket: TcpStream,
}

/// It is given up when this is dropped.
pub struct Place(Arc<Lobby>, Arc<Guest>);

impl Lobby {
    pub fn enter(self: &Arc<Self>, socket: &TcpStream, address: IpAddr) -> io::Result<Place> {
        let is_full = |guests: &mut Vec<_>| guests.len() >= PLACES;
        let mut guests = self.guests.lock().expect("a panic aborts");
        if is_full(&mut guests) {
            // This fails only if it has left already.
            let _ = guests[victim(guests.iter().map(|guest| guest.address))].socket.shutdown(Shutdown::Both);
            guests = self.left.wait_timeout_while(guests, EVICTION_MAX, is_full).expect("a panic aborts").0;
        }
        if is_full(&mut guests) {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let guest = Arc::new(Guest { address, socket: socket.try_clone()? });
        guests.push(guest.clone());
        Ok(Place(self.clone(), guest))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.guests.lock().expect("a panic aborts").retain(|guest| !Arc::ptr_eq(guest, &self.1));
        self.0.left.notify_one();
    }
}

/// The position of the first from the most frequent address.
fn victim(addresses: impl Iterator<Item = IpAddr>) -> usize {
    let mut by_address = HashMap::new();
    for (position, address) in addresses.enumerate() {
        by_address.entry(address).or_insert((0_usize, std::cmp::Reverse(position))).0 += 1;
    }
    by_address.into_values().max().map_or(0, |(_, first)| first.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_that_holds_most_places_loses_its_oldest() {
        let among = |hosts: &[u8]| victim(hosts.iter().map(|host| IpAddr::from([127, 0, 0, *host])));
        assert_eq!(among(&[1, 2, 3, 2, 2, 1]), 1);
        assert_eq!(among(&[3, 2, 1]), 0);
    }
}
