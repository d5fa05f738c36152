package integration

import (
	"encoding/json"
	"fmt"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// explained is a connection that `policy explain` and a real packet must agree on.
type explained struct {
	// from, to and port are the command's arguments.
	from, to string
	port     int
	// client sends the packet to host and hostPort. server is who answers, or "" for nobody.
	client   *lab.Netns
	host     string
	hostPort int
	server   string
	// path holds phrases of the explanation.
	path []string
}

func agreeWithPackets(h *lab.Host, cases ...explained) {
	h.T.Helper()
	var packets []func() error
	for _, c := range cases {
		var report struct {
			Answers []struct {
				Allowed bool
				Path    string
			}
		}
		said := operate(h, "policy", "explain", "--json", c.from, c.to, fmt.Sprint(c.port, "/tcp"))
		h.Must(json.Unmarshal([]byte(said), &report))
		if len(report.Answers) != 1 || report.Answers[0].Allowed != (c.server != "") {
			h.T.Fatalf("from %s to %s, port %d, where %q should answer: %s", c.from, c.to, c.port, c.server, said)
		}
		contains(h, report.Answers[0].Path, c.path...)
		if c.server == "" {
			packets = append(packets, miss(c.client, c.host, c.hostPort))
		} else {
			packets = append(packets, reach(c.client, c.host, c.hostPort, c.server))
		}
	}
	all(h, packets...)
}

// underAnOpenPolicy gives the host a LAN that routes to it, and a policy that limits nobody.
func underAnOpenPolicy(h *lab.Host) {
	h.Connect()
	routeFromLAN(h)
	h.WritePolicy(`{"version": 1}`)
}

func TestExplainKnowsAllowFrom(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		underAnOpenPolicy(h)
		n := h.Network("apps", lab.PolicyKey, dualStack, `"allowFrom": ["`+lab.LANV4+`/32"]`)
		n.Add(h.Container("web", 8080).As("prod/web"))
		api := n.Add(h.Container("api").As("prod/api"))
		refused := []string{"not in allowFrom"}
		agreeWithPackets(h,
			explained{lab.LANV4, "host", 8080, h.LAN, lab.HostV4, 8080, "web", []string{"through the host's"}},
			explained{lab.FarV4, "host", 8080, h.Far, lab.HostV4, 8080, "", refused},
			explained{lab.FarV4, lab.HostV4, 8080, h.Far, lab.HostV4, 8080, "", refused},
			explained{lab.LANV6, "host", 8080, h.LAN, lab.HostV6, 8080, "", refused},
			explained{lab.FarV4, "prod/web", lab.Port, h.Far, lab.HostV4, 8080, "", []string{"not in allowFrom", "private unless"}},
			explained{"prod/api", "host", 8080, api.Netns, lab.HostV4, 8080, "web", nil},
			explained{"host", "host", 8080, h.Netns, lab.HostV4, 8080, "web", nil},
		)
		contains(h, operate(h, "policy", "explain", lab.FarV4, "host", "8080/tcp"), "denied: "+lab.FarV4+" to prod/web/main", "  path:    the rule ")
	})
}

func TestExplainKnowsWhoMayConnectStraightToAContainer(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		underAnOpenPolicy(h)
		start := func(name string, number int, keys ...string) (mapped, unmapped *lab.Container) {
			n := h.Network(name, append(keys, lab.PolicyKey, fmt.Sprintf(`"bridge": "br%[1]d", "subnets": ["10.%[1]d.0.0/24"]`, number))...)
			mapped = h.Container(name+"-web", 8080+number).As(name + "/web")
			return n.Add(mapped), n.Add(h.Container(name + "-db").As(name + "/db"))
		}
		web, db := start("private", 1)
		_, published := start("published", 2, `"ingress": "published"`)
		_, open := start("open", 3, `"ingress": "open"`)
		const port = lab.Port
		private := []string{`"10.1.0.0/24 private unless ingress is open"`, "no port of the host is mapped"}
		agreeWithPackets(h,
			explained{lab.LANV4, "private/db", port, h.LAN, db.IP(), port, "", private},
			explained{lab.LANV4, db.IP(), port, h.LAN, db.IP(), port, "", private},
			explained{lab.LANV4, "published/db", port, h.LAN, published.IP(), port, "", []string{"ingress published"}},
			explained{lab.LANV4, "open/db", port, h.LAN, open.IP(), port, "open-db", []string{"straight to " + open.IP()}},
			// The networks of one policy are joined, which lifts the default but not a choice.
			explained{"open/db", "private/db", port, open.Netns, db.IP(), port, "private-db", []string{"straight to " + db.IP()}},
			explained{"open/db", "published/db", port, open.Netns, published.IP(), port, "", []string{"ingress published"}},
			explained{"open/db", "published/web", port, open.Netns, lab.HostV4, 8082, "published-web", []string{"8082"}},
			// One open way is enough, and the answer names the closed one too.
			explained{lab.LANV4, web.IP(), port, h.LAN, lab.HostV4, 8081, "private-web", []string{"8081; ", "drops it straight to " + web.IP()}},
		)
		h.LAN.Misses(web.IP(), port)
		contains(h, operate(h, "policy", "explain", "open/later", "private/later", "80/tcp"), "allowed: ", "a container that starts later")
	})
}

func TestExplainKnowsTheAddressOfAMappedPort(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		underAnOpenPolicy(h)
		c := h.Container("web").As("prod/web")
		c.Mappings = append(lab.Ports(localhost, 8080), lab.Ports(lab.HostV4, 8081)...)
		h.Network("apps", lab.PolicyKey).Add(c)
		// The neighbour sends its packets for 127.0.0.1 to the host, and takes the replies.
		h.LAN.Sh("sysctl -qw net.ipv4.conf.all.route_localnet=1; ip addr flush dev lo; ip route add 127.0.0.1 via " + lab.HostV4)
		local := []string{"localhost ports stay on this host"}
		agreeWithPackets(h,
			explained{lab.LANV4, localhost, 8080, h.LAN, localhost, 8080, "", local},
			explained{lab.LANV4, "host", 8080, h.LAN, lab.HostV4, 8080, "", local},
			explained{"host", localhost, 8080, h.Netns, localhost, 8080, "web", nil},
			explained{lab.LANV4, "host", 8081, h.LAN, lab.HostV4, 8081, "web", []string{lab.HostV4 + ":8081"}},
		)
	})
}
