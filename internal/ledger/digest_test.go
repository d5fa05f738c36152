package ledger_test

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/portmap"
)

func TestDigestAnswersAsItsAttachmentsWould(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	// These ports are prefixes and suffixes of each other as text.
	mapping := func() portmap.Mapping {
		return portmap.Mapping{
			Protocol: []portmap.Protocol{portmap.TCP, portmap.UDP, portmap.SCTP}[random.IntN(3)],
			HostPort: []uint16{8, 80, 8080}[random.IntN(3)],
		}
	}
	for range 500 {
		written := &ledger.Digest{Stamp: "a\nb", Links: map[string]int{"br0": 7}}
		holders, ports := map[netip.Addr]ledger.Key{}, map[ledger.Key][]portmap.Mapping{}
		for i := range random.IntN(5) {
			key, network := ledger.KeyOf(fmt.Sprint("c", i), "eth 0"), []string{"apps", "apps2"}[random.IntN(2)]
			if i == 3 {
				key = ledger.StockKey
			}
			addrs := []netip.Addr{netip.AddrFrom4([4]byte{10, 3: byte(i)}), netip.AddrFrom16([16]byte{0xfd, 15: byte(i)})}[:random.IntN(3)]
			for _, addr := range addrs {
				if network == "apps" && key != ledger.StockKey {
					holders[addr] = key
				}
			}
			ports[key] = []portmap.Mapping{mapping(), mapping()}[:random.IntN(3)]
			written.Entries = append(written.Entries, ledger.NewEntry(key, network, addrs, ports[key]))
		}

		data := written.Encode()
		d := ledger.DecodeDigest(data)
		if d == nil || d.Stamp != written.Stamp || !maps.Equal(d.Links, written.Links) || !slices.Equal(d.Entries, written.Entries) {
			t.Fatalf("%s\nis read as %+v", data, d)
		}
		if got := d.Holders("apps"); !maps.Equal(got, holders) {
			t.Fatalf("holders: got %v, want %v", got, holders)
		}
		asker, wanted, contested := ledger.KeyOf("c0", "eth 0"), mapping(), false
		for key, held := range ports {
			contested = contested || (key != asker && slices.Contains(held, wanted))
		}
		if d.Contested(asker, []portmap.Mapping{wanted}) != contested {
			t.Fatalf("%s should be contested: %t, in\n%s", wanted, contested, data)
		}
		if cut := data[:random.IntN(len(data))]; ledger.DecodeDigest(cut) != nil {
			t.Fatalf("a digest that was cut short is trusted:\n%s", cut)
		}
	}
}

func FuzzDigest(f *testing.F) {
	f.Add((&ledger.Digest{}).Encode())
	f.Add([]byte(`{"stamp":"1","host":{"bridges":[{"name":"br0"}]},"links":{"br0":2}}` + "\nc1@eth0 apps 10.0.0.2, 80t,\n- nomad  53u,\nend 1"))
	f.Fuzz(func(t *testing.T, data []byte) {
		d := ledger.DecodeDigest(data)
		if d == nil {
			return
		}
		written := d.Encode()
		again := ledger.DecodeDigest(written)
		if again == nil || !slices.Equal(again.Entries, d.Entries) || !maps.Equal(again.Holders("apps"), d.Holders("apps")) ||
			!bytes.HasSuffix(data, []byte("\nend 1")) {
			t.Errorf("%q was accepted, and stored as %q", data, written)
		}
	})
}
