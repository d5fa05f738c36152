package tables

import (
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"time"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// The rules note each denied flow in one of these sets.
const (
	setFlows         = "denied_flows"
	setPortlessFlows = "denied_portless_flows"
	// FlowMemory is how long the kernel keeps a flow after its last packet.
	FlowMemory = time.Hour
	maxFlows   = 4096
)

// Counts returns for each of the realm's members how many packets were denied in each
// direction since it was attached.
func Counts(ctx context.Context, realm spec.Realm) (counts [][2]uint64, err error) {
	var conn nft.Conn
	defer conn.Close()
	name := TableName(realm.File)
	byOwner := map[string][2]uint64{}
	add := func(table nft.TableID, set string, d spec.Direction) {
		elements, readErr := conn.ReadSet(ctx, table, set)
		err = errors.Join(err, readErr)
		for _, e := range elements {
			sums := byOwner[e.Owner]
			sums[d] += e.Packets
			byOwner[e.Owner] = sums
		}
	}
	for _, f := range nft.Families() {
		for _, d := range spec.Directions() {
			add(nft.Inet(name), f.Set(setDenied+d.String()), d)
		}
	}
	add(nft.Inet(name), setForged, spec.Egress)
	add(nft.Bridge(name), setForged, spec.Egress)
	counts = make([][2]uint64, len(realm.Members))
	for i, m := range realm.Members {
		counts[i] = byOwner[ownerOf(m)]
	}
	return counts, err
}

// Flow is the denied packets from one address to one port of another.
type Flow struct {
	From, To netip.Addr
	Port     spec.Port
	Packets  uint64
	// Age is the time since the last of them.
	Age time.Duration
}

// Flows returns what the policy of a file has denied within FlowMemory.
func Flows(ctx context.Context, file string) (flows []Flow, err error) {
	var conn nft.Conn
	defer conn.Close()
	for _, f := range nft.Families() {
		for _, set := range []string{setFlows, setPortlessFlows} {
			elements, readErr := conn.ReadSet(ctx, nft.Inet(TableName(file)), f.Set(set))
			err = errors.Join(err, readErr)
			for _, e := range elements {
				flows = append(flows, decodeFlow(f, e))
			}
		}
	}
	return flows, err
}

// decodeFlow reads the key "source . destination . protocol . port", in which the port may be missing.
func decodeFlow(f nft.Family, e nft.Counted) Flow {
	const word = 4 // The protocol and the port are each padded to this.
	size := int(f.AddrType().Bytes)
	key := make([]byte, 2*size+2*word)
	copy(key, e.Key)
	from, _ := netip.AddrFromSlice(key[:size])
	to, _ := netip.AddrFromSlice(key[size : 2*size])
	port := spec.PortOf(spec.Protocol(key[2*size]), binary.BigEndian.Uint16(key[2*size+word:]))
	timeLeft := time.Duration(e.ExpiresMillis) * time.Millisecond
	return Flow{From: from, To: to, Port: port, Packets: e.Packets, Age: FlowMemory - timeLeft}
}
