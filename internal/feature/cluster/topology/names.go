package topology

import (
	"crypto/sha256"
	"encoding/hex"
)

// BridgeName returns the default name of a cluster network's bridge.
func BridgeName(network string) string { return "nbc-" + ShortName(network) }

// ShortName returns a network's name if that fits into a link's name after a prefix of four
// characters. Otherwise it returns the start of the name and a hash.
func ShortName(network string) string {
	const room = 11
	if len(network) <= room {
		return network
	}
	sum := sha256.Sum256([]byte(network))
	return network[:3] + hex.EncodeToString(sum[:4])
}
