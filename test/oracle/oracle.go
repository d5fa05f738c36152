// Package oracle is a second reading of docs/policy.md. It shares no code with the plugin.
package oracle

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/test/lab"
)

// Policy is a policy file.
type Policy struct {
	Version      int    `json:"version"`
	Mode         string `json:"mode,omitzero"`
	Isolate      bool   `json:"isolateNamespaces"`
	Unidentified string `json:"unidentified"`
	Rules        []Rule `json:"rules"`
}

// The values of Mode. The default is to enforce.
const (
	Enforce = "enforce"
	Audit   = "audit"
)

// Rule is one of its rules.
type Rule struct {
	Mode    string  `json:"mode,omitzero"`
	Select  Peer    `json:"select"`
	Ingress []Entry `json:"ingress,omitzero"`
	Egress  []Entry `json:"egress,omitzero"`
}

// Entry is an item of "ingress" or "egress".
type Entry struct {
	From  []Peer   `json:"from,omitzero"`
	To    []Peer   `json:"to,omitzero"`
	Ports []string `json:"ports,omitzero"`
}

// Peer is a selector, or another item of "from" or "to".
type Peer struct {
	Namespace string   `json:"namespace,omitzero"`
	Job       string   `json:"job,omitzero"`
	Group     string   `json:"group,omitzero"`
	CIDR      string   `json:"cidr,omitzero"`
	Except    []string `json:"except,omitzero"`
	Host      bool     `json:"host,omitzero"`
	Domain    string   `json:"domain,omitzero"`
}

// End is a container, the host of the container at the other end, or else the machine at Addr.
// A container is the same End on any node, and at its own address as through a mapped port.
type End struct {
	Host, Container bool
	// OtherHost is another node of the cluster network. As a client, its Addr is the one that it sends from.
	OtherHost             bool
	Namespace, Job, Group string
	Addr                  string
	// Domain is a name for which the resolver has given the client this server's address.
	Domain string
}

// Args returns a container's CNI_ARGS.
func (e End) Args() [][2]string {
	if e.Namespace == "" {
		return nil
	}
	return lab.JobArgs(e.Namespace, e.Job, e.Group)
}

var launchSuffix = regexp.MustCompile(`/(periodic|dispatch)-.*`)

func (p Peer) names(e End) bool {
	like := func(pattern, name string) bool {
		start, end, wild := strings.Cut(pattern, "*") // no pattern here has two
		return pattern == "" || pattern == name || (wild && len(name) >= len(start+end) && strings.HasPrefix(name, start) && strings.HasSuffix(name, end))
	}
	holds := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(netip.MustParseAddr(e.Addr)) }
	switch {
	case p.Host:
		return e.Host || e.OtherHost
	case p.Domain != "":
		return !e.Host && !e.Container && standsFor(p.Domain, e.Domain) && !netip.MustParseAddr(e.Addr).IsLinkLocalUnicast()
	case p.CIDR != "":
		return !e.Host && !e.Container && holds(p.CIDR) && !slices.ContainsFunc(p.Except, holds)
	}
	return e.Namespace != "" && like(p.Namespace, e.Namespace) && like(p.Group, e.Group) &&
		(like(p.Job, e.Job) || like(p.Job, launchSuffix.ReplaceAllString(e.Job, "")))
}

func (e Entry) lists(peer End, protocol lab.Protocol, port int) bool {
	anyPeer := e.From == nil && e.To == nil
	return (anyPeer || slices.ContainsFunc(slices.Concat(e.From, e.To), func(p Peer) bool { return p.names(peer) })) &&
		(e.Ports == nil || slices.ContainsFunc(e.Ports, func(text string) bool {
			numbers, only, _ := strings.Cut(text, "/")
			bounds := strings.Split(numbers, "-")
			low, _ := strconv.Atoi(bounds[0])
			high, _ := strconv.Atoi(bounds[len(bounds)-1])
			return (only == "" || only == string(protocol)) && low <= port && port <= high
		}))
}

// Allows reports whether a connection passes: both ends agree to it, or the policy only audits.
// The port is the server's own, and never a host port that leads to it.
func (p Policy) Allows(from, to End, protocol lab.Protocol, port int) bool {
	p.Rules = slices.DeleteFunc(slices.Clone(p.Rules), func(r Rule) bool { return r.Mode == Audit })
	return p.Mode == Audit || p.bothAgree(from, to, protocol, port)
}

// Audits reports whether a connection passes, and would not if every rule were enforced.
func (p Policy) Audits(from, to End, protocol lab.Protocol, port int) bool {
	return p.Allows(from, to, protocol, port) && !p.bothAgree(from, to, protocol, port)
}

func (p Policy) bothAgree(from, to End, protocol lab.Protocol, port int) bool {
	return p.letsOut(from, to, protocol, port) && p.letsIn(from, to, protocol, port)
}

// letsOut is the client's answer.
func (p Policy) letsOut(from, to End, protocol lab.Protocol, port int) bool {
	if to.OtherHost {
		to = End{Host: true} // "host" names every node, and no "cidr" names any
	}
	var limits, lists bool
	for _, r := range p.Rules {
		if r.Egress != nil && r.Select.names(from) {
			limits = true
			lists = lists || slices.ContainsFunc(r.Egress, func(e Entry) bool { return e.lists(to, protocol, port) })
		}
	}
	return lists || !limits
}

// letsIn is the server's answer.
func (p Policy) letsIn(from, to End, protocol lab.Protocol, port int) bool {
	var limits, lists, names bool
	for _, r := range p.Rules {
		if r.Ingress != nil && r.Select.names(to) {
			limits = true
			for _, e := range r.Ingress {
				lists = lists || e.lists(from, protocol, port)
				names = names || (e.From != nil && e.lists(from, protocol, port))
			}
		}
	}
	refused := p.Isolate && from.Namespace != "" && to.Namespace != "" && from.Namespace != to.Namespace && !names
	return from.Host || ((lists || !limits) && !refused)
}

func (p Policy) String() string {
	text, err := json.Marshal(p)
	if err != nil {
		return fmt.Sprint(err)
	}
	return string(text)
}

// OneOf picks a value.
func OneOf[T any](random *rand.Rand, values ...T) T { return values[random.IntN(len(values))] }

// listOf returns a list of up to most values, which is not nil.
func listOf[T any](random *rand.Rand, least, most int, value func() T) []T {
	list := []T{}
	for range least + random.IntN(most-least+1) {
		list = append(list, value())
	}
	return list
}

// RandomContainer has no identity one time in eight.
func RandomContainer(random *rand.Rand) End {
	if random.IntN(8) == 0 {
		return End{Container: true}
	}
	return End{
		Container: true, Namespace: OneOf(random, "prod", "prod", "ci-1", "ci-2"), Group: OneOf(random, "main", "side"),
		Job: OneOf(random, "db", "api", "api2", "db/periodic-1700000000", "api/dispatch-1700000000-0a1b2c3d"),
	}
}

// RandomPolicy has CIDRs that hold the host's and the containers' addresses too. Its
// ports are around lab.Port, and around host ports from 9000 on.
func RandomPolicy(random *rand.Rand, mostRules int) Policy {
	selector := func() Peer {
		return Peer{
			Namespace: OneOf(random, "prod", "prod", "ci-*", "ci-1", "*"), Job: OneOf(random, "", "db", "api", "api*", "*2"),
			Group: OneOf(random, "", "", "main", "s*e"),
		}
	}
	peer := func() Peer {
		return OneOf(random, selector(), selector(), selector(), selector(), selector(), Peer{Host: true}, OneOf(random,
			Peer{CIDR: "0.0.0.0/0"}, Peer{CIDR: "::/0"}, Peer{CIDR: "10.0.0.0/8"}, Peer{CIDR: "192.0.2.0/24"}, Peer{CIDR: lab.FarV4 + "/32"},
		), OneOf(random,
			Peer{CIDR: "0.0.0.0/0", Except: []string{"198.51.100.0/24", "10.9.0.0/16"}}, Peer{CIDR: "2001:db8::/32", Except: []string{lab.LANV6 + "/128"}},
		))
	}
	entries := func(ingress bool) []Entry {
		if random.IntN(3) == 0 {
			return nil
		}
		return listOf(random, 0, 4, func() (e Entry) {
			if peers := listOf(random, 1, 3, peer); random.IntN(5) == 0 {
				e.From = nil
			} else if ingress {
				e.From = peers
			} else {
				e.To = peers
			}
			if random.IntN(4) != 0 {
				e.Ports = listOf(random, 1, 2, func() string {
					return OneOf(random, "80", "81", "80/tcp", "81/udp", "70-80/udp", "81-90/tcp", "80-81", "9000-9999")
				})
			}
			return e
		})
	}
	return Policy{Version: 1, Isolate: random.IntN(2) == 0, Unidentified: "allow", Rules: listOf(random, mostRules/2, mostRules, func() Rule {
		return Rule{Mode: OneOf(random, "", "", Enforce, Audit), Select: selector(), Ingress: entries(true), Egress: entries(false)}
	})}
}
