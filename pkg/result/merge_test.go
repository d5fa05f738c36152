package result_test

import (
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/pkg/result"
)

// numbered returns a result with an address, a route and a search domain for each
// number. Every other IP has the short form, which must make no difference.
func numbered(numbers []int) *current.Result {
	r := &current.Result{}
	for i, n := range numbers {
		ip := net.IPv4(10, 0, byte(n>>8), byte(n))
		if i%2 == 0 {
			ip = ip.To4()
		}
		addr := net.IPNet{IP: ip, Mask: net.CIDRMask(32, 32)}
		r.IPs = append(r.IPs, &current.IPConfig{Address: addr}, nil)
		r.Routes = append(r.Routes, &types.Route{Dst: addr}, nil)
		r.DNS.Search = append(r.DNS.Search, fmt.Sprint(n))
	}
	return r
}

func TestMergeKeepsTheFirstOfEach(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		var all, first []int
		for range 1 + random.IntN(30) {
			n := random.IntN(12)
			if all = append(all, n); !slices.Contains(first, n) {
				first = append(first, n)
			}
		}
		cut := random.IntN(len(all))
		got, want := result.Merge(numbered(all[:cut]), numbered(all[cut:]), "eth0", sandbox), numbered(first)
		if len(got.IPs) != len(first) || len(got.Routes) != len(first) || !slices.Equal(got.DNS.Search, want.DNS.Search) {
			t.Fatalf("%v then %v: got %s", all[:cut], all[cut:], encode(t, got))
		}
		for i := range first {
			if ip := want.IPs[2*i].Address.IP; !got.IPs[i].Address.IP.Equal(ip) || !got.Routes[i].Dst.IP.Equal(ip) {
				t.Fatalf("%v then %v: got %s", all[:cut], all[cut:], encode(t, got))
			}
		}
	}
}

// Comparing two routes allocates, so allocations count the work.
func TestMergeIsLinearInRoutes(t *testing.T) {
	work := func(n int) float64 {
		r := numbered(rand.New(rand.NewPCG(1, 2)).Perm(n))
		return testing.AllocsPerRun(1, func() { result.Merge(r, r, "eth0", sandbox) })
	}
	if few, many := work(60), work(600); many > 20*few {
		t.Errorf("%.0f allocations for 60 routes, and %.0f for 600", few, many)
	}
}

// tc-redirect-tap lists its tap twice: in the namespace, and as the virtual machine's
// interface with the address of the link that it redirects.
func TestVirtualMachineKeepsItsInterface(t *testing.T) {
	for _, c := range []struct{ ifName, guest string }{{"eth0", "tap0"}, {"veth0", "tap0"}, {"eth0", "eth0"}} {
		prev := parse(t, "host0 *"+c.ifName+" | 10.0.0.2/24@1")
		want := "host0 *" + c.ifName + " *tap0 *" + c.guest + " | 10.0.0.2/24@1 10.0.0.2/24@3"
		next := parse(t, want)
		next.Interfaces[3].Sandbox = "vm1"
		merged := result.Merge(result.Merge(prev, next, c.ifName, sandbox), next, c.ifName, sandbox)
		if out := result.Advertise(merged, c.ifName); format(out) != want || out.Interfaces[3].Sandbox != "vm1" {
			t.Errorf("got %s, want %s", format(out), want)
		}
		if got := fmt.Sprint(result.Addresses(merged, c.ifName), result.Addresses(merged, "tap0")); got != "[10.0.0.2/24] []" {
			t.Errorf("%s: the namespace's own addresses are %s", want, got)
		}
	}
}
