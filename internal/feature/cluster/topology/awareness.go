package topology

import "net/netip"

// Awareness says which peers are known to have heard of this node's addresses. Only a node under a
// policy keeps it.
//
// A peer that has not heard of an address takes it for one outside the cluster. Its containers then
// connect to the mapped ports there with that peer's address, and would pass for its host. So mapped
// ports refuse every peer at an address that is not among Told, and the peers in Unaware at any.
type Awareness struct {
	// Told are the addresses that this node had when it last asked its peers to confirm them.
	Told []netip.Addr `json:"told,omitempty"`
	// Asked is the servers' index of that request.
	Asked uint64 `json:"asked,omitempty"`
	// Unaware has the first subnet of each peer that has not confirmed. Its addresses are refused at mapped ports.
	Unaware []netip.Prefix `json:"unaware,omitempty"`
}

// ToldAddrs returns the node's addresses that each peer has either confirmed or is held to be unaware of.
// Until the first request has had its answers, those that the node has published stand in, so that a policy
// which comes to a running cluster cuts nothing off.
func (m Membership) ToldAddrs() []netip.Addr {
	if len(m.Awareness.Told) == 0 {
		return m.Self.AllAddrs()
	}
	return m.Awareness.Told
}
