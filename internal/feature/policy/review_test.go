package policy

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

const (
	allOpen  = `{"version": 1}`
	dbClosed = `{"version": 1, "rules": [{"select": {"namespace": "prod", "job": "db"}, "ingress": []}]}`
)

func addrsOf(texts ...string) (addrs []netip.Addr) {
	for _, text := range texts {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	return addrs
}

// besideAPeer returns a realm whose other node runs db behind its port 5432. That node shares
// 172.17.0.1 with a third, and has lost 192.0.2.99 to this host.
func besideAPeer() spec.Realm {
	own := netip.MustParsePrefix("10.64.1.0/24")
	port := model.MappedPort{Protocol: portmap.TCP, At: netip.MustParseAddrPort("0.0.0.0:5432"), To: netip.MustParseAddrPort("10.64.2.2:80")}
	return spec.Realm{
		Subnets: []netip.Prefix{own},
		Members: []spec.Member{{Job: model.Job{Namespace: "prod", ID: "web"}, Addrs: addrsOf("10.64.1.2")}},
		Remote: []model.RemoteNetwork{{
			Ranges:     []model.Span{{Whole: netip.MustParsePrefix("10.64.0.0/12"), Own: own}},
			Containers: []model.Container{{Job: model.Job{Namespace: "prod", ID: "db"}, Addrs: addrsOf("10.64.2.2")}},
			Nodes: []model.RemoteNode{{
				Addrs: addrsOf("192.0.2.2", "192.0.2.99", "172.17.0.1"), PortAddrs: addrsOf("192.0.2.2", "192.0.2.99"), Ports: model.MappedPorts{port},
			}},
		}},
	}
}

func judgeUnder(t *testing.T, text string) *judge {
	t.Helper()
	p, err := spec.Parse(text)
	if err != nil {
		t.Fatal(err)
	}
	return &judge{evaluators: []*spec.Evaluator{p.In(besideAPeer(), addrsOf("192.0.2.1", "192.0.2.99"))}}
}

func tcp(client, server string) conntrack.Connection {
	from, to := netip.MustParseAddrPort(client+":40000"), netip.MustParseAddrPort(server)
	return conntrack.Connection{Protocol: unix.IPPROTO_TCP, Original: conntrack.Tuple{Src: from, Dst: to}, Reply: conntrack.Tuple{Src: to, Dst: from}}
}

func TestOnlyAPeersOwnAddressLeadsToItsPorts(t *testing.T) {
	j := judgeUnder(t, dbClosed)
	for server, want := range map[string]fate{"192.0.2.2:5432": stop, "192.0.2.99:5432": keep, "172.17.0.1:5432": keep} {
		if got := j.fateOf(tcp("10.64.1.2", server)); got != want {
			t.Errorf("a connection to %s has the fate %d, want %d", server, got, want)
		}
	}
}

func TestAReviewFollowsAPortToItsDemotedContainer(t *testing.T) {
	r := review{realms: []spec.Realm{besideAPeer()}, demoted: map[netip.Addr]bool{netip.MustParseAddr("10.64.2.2"): true}}
	for server, want := range map[string]bool{"192.0.2.2:5432": true, "10.64.2.2:80": true, "192.0.2.2:22": false} {
		if got := r.concerned()(tcp("192.0.2.1", server)); got != want {
			t.Errorf("the host's connection to %s is judged again: %t, want %t", server, got, want)
		}
	}
}

// The second policy comes between a decision and its mark, and its own review has found nothing to do.
func TestAReviewTakesBackAMarkThatCameTooLate(t *testing.T) {
	for _, c := range []struct {
		first, second string
		mark          uint32
	}{{allOpen, dbClosed, tables.EndedMark}, {dbClosed, allOpen, 0}} {
		tracked := tcp("10.64.1.2", "10.64.2.2:80")
		tracked.Mark = c.mark
		inForce := c.first
		latestJudge := func() (*judge, error) { return judgeUnder(t, inForce), nil }
		err := settle(t.Context(), []conntrack.Connection{tracked}, latestJudge, func(v verdicts) error {
			inForce = c.second
			if len(v[stop]) > 0 {
				tracked.Mark = tables.EndedMark
			}
			if len(v[resume]) > 0 {
				tracked.Mark = 0
			}
			return nil
		})
		if err != nil || inForce != c.second || tracked.Mark != c.mark {
			t.Errorf("under %s the mark is %#x, want %#x: %v", inForce, tracked.Mark, c.mark, err)
		}
	}
}
