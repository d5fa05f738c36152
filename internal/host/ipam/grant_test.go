package ipam_test

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/plugins/plugins/ipam/host-local/backend/allocator"
	"github.com/containernetworking/plugins/plugins/ipam/host-local/backend/disk"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/model"
)

// contents returns the names and texts of a directory's files, other than the lock.
func contents(t *testing.T, dir string) string {
	t.Helper()
	files := map[string]string{}
	entries, _ := os.ReadDir(dir) // there is none before the first lease
	for _, entry := range entries {
		text, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		if err != nil {
			t.Fatal(err)
		}
		files[entry.Name()] = string(text)
	}
	delete(files, "lock")
	return fmt.Sprintf("%q", files)
}

func TestAllocateChoosesAsHostLocalDoes(t *testing.T) {
	for seed := range uint64(30) {
		dice := rand.New(rand.NewPCG(seed, 0))
		format := []string{"10.0.%d.%d", "fd00::%d:%x"}[seed%2]
		addr := func(subnet, host int) netip.Addr { return netip.MustParseAddr(fmt.Sprintf(format, subnet, host)) }
		var ours model.Ranges
		var theirs allocator.RangeSet
		for _, subnet := range dice.Perm(3)[:1+dice.IntN(3)] {
			first := 7 + dice.IntN(4) // the text of a later address may be longer
			r := model.Range{First: addr(subnet, first), Last: addr(subnet, first+dice.IntN(4)), Gateway: addr(subnet, 7+dice.IntN(8))}
			r.Subnet = netip.PrefixFrom(addr(subnet, 0), r.First.BitLen()-8)
			ours, theirs = append(ours, r), append(theirs, allocator.Range{
				Subnet: types.IPNet(*model.IPNet(r.Subnet)), RangeStart: r.First.AsSlice(), RangeEnd: r.Last.AsSlice(), Gateway: r.Gateway.AsSlice(),
			})
		}
		root := t.TempDir()
		store, err := disk.New("stock", root)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = store.Close() })
		dir, stock := ipam.Dir(filepath.Join(root, "ours")), allocator.NewIPAllocator(&theirs, store, 0)

		for step := range 30 {
			owner := ipam.Owner{ContainerID: fmt.Sprint("c", step), IfName: "eth0"}
			var requested []netip.Addr
			var requestedIP net.IP
			switch dice.IntN(4) {
			case 0:
				owner.ContainerID = fmt.Sprint("c", dice.IntN(step+1))
				held, err := dir.Of(owner)
				if err != nil || dir.Release(t.Context(), held...) != nil || stock.Release(owner.ContainerID, owner.IfName) != nil {
					t.Fatalf("seed %d: cannot release %v", seed, held)
				}
				continue
			case 1:
				requested = []netip.Addr{addr(dice.IntN(3), 7+dice.IntN(8))}
				requestedIP = requested[0].AsSlice()
			}
			grants, err := dir.Allocate(t.Context(), owner, []model.Ranges{ours}, requested)
			want, wantErr := stock.Get(owner.ContainerID, owner.IfName, requestedIP)
			if (err == nil) != (wantErr == nil) || (err == nil && grants[0].Range.Gateway.String() != want.Gateway.String()) {
				t.Fatalf("seed %d, step %d: got %v (%v), and host-local %v (%v)", seed, step, grants, err, want, wantErr)
			}
			if got, want := contents(t, string(dir)), contents(t, filepath.Join(root, "stock")); got != want {
				t.Fatalf("seed %d, step %d: got the files %s, and host-local %s", seed, step, got, want)
			}
		}
	}
}
