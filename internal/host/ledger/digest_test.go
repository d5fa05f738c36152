package ledger_test

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

func pick[T any](random *rand.Rand, values ...T) T { return values[random.IntN(len(values))] }

// randomRecord draws addresses and ports that are prefixes of each other as text.
func randomRecord(random *rand.Rand, id, ifName string) *model.Attachment {
	rec := &model.Attachment{
		ContainerID: id, IfName: ifName, Interfaces: []model.Interface{{}},
		Phase:   pick(random, model.Attached, model.Attached, model.Attached, model.Dead, model.Adding, model.Removing),
		Network: model.Network{Name: pick(random, "apps", "apps2"), Backend: pick(random, model.IPTables, model.NFTables)},
	}
	for range random.IntN(3) {
		addr := pick(random, "10.0.0.1/8", "10.0.0.11/8", "110.0.0.1/8", "fd00::1/64", "fd00::11/64", "fd00::1:1/64")
		rec.Interfaces[0].Addrs = append(rec.Interfaces[0].Addrs, netip.MustParsePrefix(addr))
	}
	for range random.IntN(3) {
		rec.Ports.Backend = rec.Network.Backend
		rec.Ports.Mappings = append(rec.Ports.Mappings, portmap.Mapping{
			Protocol: pick(random, portmap.TCP, portmap.UDP, portmap.SCTP), HostPort: pick[uint16](random, 8, 80, 8080),
		})
	}
	return rec
}

// overlap is what a digest should say of rec, if other is its only record.
func overlap(rec, other *model.Attachment) bool {
	running := other.Phase == model.Attached
	if other.Key() == rec.Key() || (!running && other.Phase != model.Dead) {
		return false
	}
	port := slices.ContainsFunc(other.Ports.Mappings, func(m portmap.Mapping) bool { return slices.ContainsFunc(rec.Ports.Mappings, m.Conflicts) })
	chain := rec.Ports.Backend == model.IPTables && other.ContainerID == rec.ContainerID && len(other.Ports.Mappings) > 0
	return slices.ContainsFunc(other.Addrs(), rec.Has) || (running && (port || chain))
}

func TestDigestAnswersAsItsAttachmentsWould(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	for range 500 {
		written := &ledger.Digest{Stamp: "a\nb", Links: model.Links{Forward4: true}, Indexes: map[string]int{"br0": 7}}
		asker := randomRecord(random, "c1", "eth 0")
		overlaps, attached := false, false
		revisions := map[model.Key]string{} // of the other running containers
		for _, name := range [][2]string{{"c1", "eth 0"}, {"c1", "eth1"}, {"c11", "eth 0"}, {"c2", "eth 0"}, {"dropped", "eth0"}, {"stock", ""}} {
			rec := randomRecord(random, name[0], name[1])
			switch {
			case random.IntN(3) == 0:
				continue
			case rec.ContainerID == "dropped":
				written.Add(rec)
				written.Drop(rec.Key())
				continue
			case rec.ContainerID == "stock":
				written.AddStock(rec.Addrs(), rec.Ports.Mappings)
				overlaps = overlaps || overlap(asker, rec.In(model.Attached))
				continue
			case rec.Key() == asker.Key():
				attached = rec.Phase == model.Attached
			case rec.Phase == model.Attached:
				revisions[rec.Key()] = rec.Network.Revision()
			}
			written.Add(rec)
			overlaps = overlaps || overlap(asker, rec)
		}

		data := ledger.EncodeDigest(written)
		d := ledger.DecodeDigest(data)
		if d == nil || d.Stamp != written.Stamp || !maps.Equal(d.Indexes, written.Indexes) || !bytes.Equal(ledger.EncodeDigest(d), data) {
			t.Fatalf("%s\nis read as %+v", data, d)
		}
		if d.Overlaps(asker) != overlaps || d.Attached(asker.Key()) != attached {
			t.Fatalf("%v with %v: want overlap %t and attached %t in\n%s", asker.Addrs(), asker.Ports, overlaps, attached, data)
		}
		var sampled []string
		for _, key := range d.Sample([]model.Key{asker.Key()}, nil) {
			if key != asker.Key() {
				sampled = append(sampled, revisions[key])
			}
		}
		slices.Sort(sampled)
		if want := slices.Compact(slices.Sorted(maps.Values(revisions))); !slices.Equal(sampled, want) {
			t.Fatalf("the sample has the revisions %q, want %q, in\n%s", sampled, want, data)
		}
		if cut := data[:random.IntN(len(data))]; ledger.DecodeDigest(cut) != nil {
			t.Fatalf("a digest that was cut short is trusted:\n%s", cut)
		}
	}
}

func TestHoldersAreKnownWithAndWithoutADigest(t *testing.T) {
	s, d := newStore(t), &ledger.Digest{}
	for _, rec := range []*model.Attachment{
		{ContainerID: "dead", Phase: model.Dead, Order: 1, Network: model.Network{Name: "apps"}, Interfaces: holding("10.0.0.2/24", "10.0.0.3/24")},
		{ContainerID: "heir", Phase: model.Attached, Order: 3, Network: model.Network{Name: "apps"}, Interfaces: holding("10.0.0.2/24", "fd00::2/64")},
		{ContainerID: "late", Phase: model.Dead, Order: 2, Network: model.Network{Name: "apps"}, Interfaces: holding("fd00::2/64")},
		{ContainerID: "leaving", Phase: model.Removing, Network: model.Network{Name: "apps"}, Interfaces: holding("10.0.0.4/24")},
		{ContainerID: "elsewhere", Phase: model.Attached, Network: model.Network{Name: "apps2"}, Interfaces: holding("10.0.0.5/24")},
	} {
		rec.IfName = "eth0"
		must(t, s.Put(rec))
		d.Add(rec)
	}
	d.AddStock([]netip.Addr{netip.MustParseAddr("10.0.0.6")}, nil)
	must(t, s.PutDigest(d))
	for _, source := range []string{"digest", "records"} {
		if (s.Digest() != nil) != (source == "digest") {
			t.Fatalf("from the %s: the digest is %v", source, s.Digest())
		}
		holders, err := s.Holders("apps")
		must(t, err)
		if got, want := fmt.Sprint(holders), "map[10.0.0.2:heir@eth0 10.0.0.3:dead@eth0 fd00::2:heir@eth0]"; got != want {
			t.Errorf("from the %s: got %s, want %s", source, got, want)
		}
		must(t, s.DeleteDigest())
	}
}

func holding(addrs ...string) []model.Interface {
	var iface model.Interface
	for _, addr := range addrs {
		iface.Addrs = append(iface.Addrs, netip.MustParsePrefix(addr))
	}
	return []model.Interface{iface}
}

func FuzzDigest(f *testing.F) {
	f.Add(ledger.EncodeDigest(&ledger.Digest{}))
	f.Add([]byte(`{"stamp":"1","host":{"bridges":[{"name":"br0"}]},"links":{"br0":2}}` + "\n4\n1\n34\nc1@eth0 apps 0a1b 10.0.0.2, 80t,\n    53u,\nend 5"))
	f.Add([]byte("{}\nc1@eth0 apps 10.0.0.2, 80t,\nend 1"))
	f.Fuzz(func(t *testing.T, data []byte) {
		d := ledger.DecodeDigest(data)
		if d == nil {
			return
		}
		written := ledger.EncodeDigest(d)
		again := ledger.DecodeDigest(written)
		if again == nil || !bytes.HasSuffix(data, []byte("\nend 5")) {
			t.Fatalf("%q was accepted, and stored as %q", data, written)
		}
		// Writing drops the empty lists of links. All else must come back.
		if again.Links = d.Links; !reflect.DeepEqual(again, d) {
			t.Errorf("%q changed by being stored as %q", data, written)
		}
	})
}
