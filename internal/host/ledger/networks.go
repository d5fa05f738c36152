package ledger

import (
	"encoding/json"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// Network returns the stored network of that name, or nil.
func (s Store) Network(name string) *model.Network {
	v := load[networkV1](s.path(networks, name))
	if v == nil || v.Version != formatVersion || v.Name != name {
		return nil
	}
	n := v.toModel(nil)
	// An older file has its access only in its subnets, and may have none of those.
	if v.Access == nil && len(v.Subnets) == 0 {
		n.Access = s.accessInRecords(name)
	}
	return &n
}

// EncodeNetwork returns the content of a network's file, for a feature that keeps a copy.
func EncodeNetwork(n model.Network) []byte { return config.Marshal(networkToV1(n)) }

// DecodeNetwork reads what EncodeNetwork has written for the network of that name, or returns nil.
func DecodeNetwork(name string, data []byte) *model.Network {
	var v networkV1
	if err := json.Unmarshal(data, &v); err != nil || v.Version != formatVersion || v.Name != name {
		return nil
	}
	return new(v.toModel(nil))
}

// accessInRecords returns the access of the network's newest record that has a subnet.
func (s Store) accessInRecords(network string) model.Access {
	newestFirst, _, _ := s.All(Ready)
	for _, rec := range newestFirst {
		hasSubnet := len(rec.Network.Subnets) > 0 || len(rec.Subnets) > 0
		if rec.Network.Name == network && hasSubnet {
			return rec.Network.Access
		}
	}
	return model.Access{}
}

// Networks returns every stored network, sorted by name.
func (s Store) Networks() ([]model.Network, error) { return loadAll(s, networks, s.Network) }

// PutNetwork stores a network.
func (s Store) PutNetwork(n model.Network) error {
	return s.Write(s.path(networks, n.Name), EncodeNetwork(n))
}

// DeleteNetwork deletes a stored network. Records keep their own copies.
func (s Store) DeleteNetwork(name string) error { return s.Remove(s.path(networks, name)) }

// HostLease returns what is stored of a host-side link, or nil.
func (s Store) HostLease(link string) *model.HostLease {
	v := load[hostLeaseV1](s.path(hostLinks, link))
	if v == nil || v.Version != formatVersion || v.Link.Name != link {
		return nil
	}
	return &v.HostLease
}

// HostLeases returns what is stored of every host-side link.
func (s Store) HostLeases() ([]model.HostLease, error) { return loadAll(s, hostLinks, s.HostLease) }

// PutHostLease stores a host-side link.
func (s Store) PutHostLease(l model.HostLease) error {
	v := hostLeaseV1{Version: formatVersion, HostLease: l}
	return s.Write(s.path(hostLinks, l.Link.Name), config.Marshal(v))
}

// DiscardHostLeaseWrite removes what a killed PutHostLease has left. It needs the network's lock.
func (s Store) DiscardHostLeaseWrite(link string) { writer.RemoveTemp(s.path(hostLinks, link)) }

// DeleteHostLease deletes what is stored of a host-side link.
func (s Store) DeleteHostLease(link string) error { return s.Remove(s.path(hostLinks, link)) }
