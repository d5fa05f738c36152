package member

import (
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
)

// publicKey returns the key to publish, or "" if the node needs none. It has one as soon as its conflist
// asks for encryption, so that every peer knows it by the time that comes into force.
//
// The private key is read at every step, so one that is lost is soon replaced.
func (m *member) publicKey() (string, error) {
	needed := overlay.Encrypts(m.settings().Tunnel) || overlay.Encrypts(m.inForce.Tunnel)
	if !needed {
		return "", nil
	}
	return cluster.FilesIn(m.Store).Keys().Public(m.config.Name)
}
