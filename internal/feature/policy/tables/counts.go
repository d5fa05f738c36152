package tables

import (
	"context"
	"encoding/binary"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/traffic"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// DropMemory is how long a denied flow is kept after its last packet.
const DropMemory = time.Hour

// countingSet is a set that packets fill, in each family. Its key has the protocol, and those of the
// source, the destination and the port that are chosen here.
type countingSet struct {
	name           string
	from, to, port bool
	denied         bool
	size           uint32
}

var (
	deniedFlows    = countingSet{name: "denied_flows", from: true, to: true, port: true, denied: true, size: 4096}
	deniedPortless = countingSet{name: "denied_portless_flows", from: true, to: true, denied: true, size: 4096}

	// Machines outside have sets of their own, so that they cannot crowd out the flows among jobs and hosts.
	seenInside      = countingSet{name: "seen_inside", from: true, to: true, port: true, size: 16384}
	seenToOutside   = countingSet{name: "seen_to_outside", from: true, to: true, port: true, size: 4096}
	seenFromOutside = countingSet{name: "seen_from_outside", from: true, to: true, port: true, size: 4096}
	seenPortless    = countingSet{name: "seen_portless", from: true, to: true, size: 1024}
	// These take what finds the others full.
	seenToMany   = countingSet{name: "seen_to_many", from: true, port: true, size: 1024}
	seenFromMany = countingSet{name: "seen_from_many", to: true, port: true, size: 1024}
	seenOverflow = countingSet{name: "seen_overflow", size: 8}
)

func deniedSets() []countingSet { return []countingSet{deniedFlows, deniedPortless} }

func seenSets() []countingSet {
	return []countingSet{seenInside, seenToOutside, seenFromOutside, seenPortless, seenToMany, seenFromMany, seenOverflow}
}

func (s countingSet) timeout() time.Duration {
	if s.denied {
		return DropMemory
	}
	return traffic.Memory
}

func (s countingSet) fields(f nft.Family) (fields []nft.Field) {
	if s.from {
		fields = append(fields, f.Src())
	}
	if s.to {
		fields = append(fields, f.Dst())
	}
	fields = append(fields, nft.Protocol())
	if s.port {
		fields = append(fields, nft.DstPort())
	}
	return fields
}

func (b *builder) addCounting(f nft.Family, s countingSet) {
	var kinds []nftables.SetDatatype
	for _, field := range s.fields(f) {
		kinds = append(kinds, field.Kind)
	}
	set := b.Set(f.Set(s.name), kinds...)
	set.Timeout = s.timeout()
	set.Size = s.size
}

// note adds the packet to the set, or renews it there, and counts it. The rule ends if the set is full.
func (s countingSet) note(f nft.Family) nft.Exprs {
	update := &expr.Dynset{SrcRegKey: 1, SetName: f.Set(s.name), Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: nft.Count()}
	return append(nft.Concatenate(s.fields(f)...), update)
}

// Count is what the kernel has counted from one address to one port of another.
type Count struct {
	// From or To is unspecified if it stands for many machines outside. If both are, the count is of
	// connections for which there was no room.
	From, To netip.Addr
	Port     spec.Port
	// Denied means that Number is of packets that the policy denies. Otherwise it is of connections that have passed.
	Denied bool
	Number uint64
	// Age is the time since the last of them.
	Age time.Duration

	set, key string
}

// ReadCounts returns those of the tables of a policy file.
func ReadCounts(ctx context.Context, conn *nft.Conn, file string) (counts []Count, err error) {
	for _, f := range nft.Families() {
		for _, set := range slices.Concat(deniedSets(), seenSets()) {
			elements, err := conn.ReadSet(ctx, nft.Inet(TableName(file)), f.Set(set.name))
			if err != nil {
				return nil, err
			}
			for _, e := range elements {
				// One that is about to expire could be gone before TakeCounts, and make that fail for all.
				if count := set.decode(f, e); count.Age < set.timeout()-time.Minute {
					counts = append(counts, count)
				}
			}
		}
	}
	return counts, nil
}

func (s countingSet) decode(f nft.Family, e nft.Counted) Count {
	const word = 4 // The protocol and the port are each padded to this.
	size := int(f.AddrType().Bytes)
	key := make([]byte, 2*size+2*word)
	copy(key, e.Key)
	nextAddr := func(present bool) (addr netip.Addr) {
		if !present {
			return model.Family(f).Unspecified()
		}
		addr, _ = netip.AddrFromSlice(key[:size])
		key = key[size:]
		return addr
	}

	count := Count{Denied: s.denied, Number: e.Packets, set: e.Set, key: e.Key}
	count.From = nextAddr(s.from)
	count.To = nextAddr(s.to)
	count.Port = spec.PortOf(spec.Protocol(key[0]), binary.BigEndian.Uint16(key[word:]))
	count.Age = max(s.timeout()-time.Duration(e.ExpiresMillis)*time.Millisecond, 0)
	return count
}

// Committer runs a write of elements that no comparison looks at.
type Committer func(ctx context.Context, write func() (commits uint32, err error)) error

// TakeCounts deletes from the kernel what ReadCounts has returned. It returns what has been added to those counts since.
func TakeCounts(ctx context.Context, conn *nft.Conn, commit Committer, file string, counts []Count) (added []Count, err error) {
	bySet := map[string]map[string]Count{}
	for _, count := range counts {
		if bySet[count.set] == nil {
			bySet[count.set] = map[string]Count{}
		}
		bySet[count.set][count.key] = count
	}
	for set, byKey := range bySet {
		for keys := range slices.Chunk(slices.Collect(maps.Keys(byKey)), nft.MaxTaken) {
			var taken []nft.Counted
			err := commit(ctx, func() (commits uint32, err error) {
				taken, err = conn.Take(ctx, nft.Inet(TableName(file)), set, keys)
				if err != nil {
					return 0, err
				}
				return 1, nil
			})
			if err != nil && !errors.Is(err, unix.ENOENT) { // What has been flushed is gone as well.
				return added, err
			}
			for _, e := range taken {
				if count := byKey[e.Key]; e.Packets > count.Number {
					count.Number = e.Packets - count.Number
					count.Age = 0
					added = append(added, count)
				}
			}
		}
	}
	return added, nil
}
