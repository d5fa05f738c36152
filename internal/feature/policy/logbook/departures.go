package logbook

import (
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
)

// Holder is the container that has an address.
type Holder struct {
	Network string `json:"network"`
	// Job has no allocation.
	Job model.Job `json:"job"`
	// Remote means that it is on another node.
	Remote bool `json:"remote,omitempty"`
}

// Departure says who had an address that has been given up since the last collection.
type Departure struct {
	Holder
	// At is the time since boot.
	At time.Duration `json:"at"`
	// Lookups are the container's. Their own file goes with it.
	Lookups []spec.Lookup `json:"lookups,omitempty"`
}

// Departures has each by its address.
type Departures map[netip.Addr]Departure

func (f Files) departuresDir() string { return filepath.Join(f.store.Dir, "departures") }

func (f Files) departurePath(addr netip.Addr) string {
	return filepath.Join(f.departuresDir(), addr.String())
}

// PutDeparture stores one. It needs the host lock.
func (f Files) PutDeparture(addr netip.Addr, d Departure) error {
	data, err := json.Marshal(d)
	if err == nil {
		err = os.MkdirAll(f.departuresDir(), 0o700)
	}
	if err != nil {
		return err
	}
	return f.store.Write(f.departurePath(addr), data)
}

// HasDeparture reports whether an address has one.
func (f Files) HasDeparture(addr netip.Addr) bool {
	_, err := os.Lstat(f.departurePath(addr))
	return err == nil
}

// DepartedAddrs lists the addresses that have one.
func (f Files) DepartedAddrs() (addrs []netip.Addr) {
	names, _ := files.Names(f.departuresDir()) // Mostly there is no directory.
	for _, name := range names {
		if addr, err := netip.ParseAddr(name); err == nil {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// Departures reads them all. A damaged one has no Network.
func (f Files) Departures() Departures {
	all := Departures{}
	for _, addr := range f.DepartedAddrs() {
		var d Departure
		data, _ := files.ReadRaw(f.departurePath(addr)) // What cannot be read is no JSON either.
		if err := json.Unmarshal(data, &d); err != nil {
			d = Departure{}
		}
		all[addr] = d
	}
	return all
}

// RemoveDeparture deletes one, as far as it can. One that stays only costs another collection.
func (f Files) RemoveDeparture(addr netip.Addr) { _ = os.Remove(f.departurePath(addr)) }
