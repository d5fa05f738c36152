package integration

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

// This file is a second reading of docs/policy.md. It shares no code with the plugin.

type oraclePolicy struct {
	Version      int          `json:"version"`
	Isolate      bool         `json:"isolateNamespaces"`
	Unidentified string       `json:"unidentified"`
	Rules        []oracleRule `json:"rules"`
}

type oracleRule struct {
	Select  oraclePeer    `json:"select"`
	Ingress []oracleEntry `json:"ingress,omitzero"`
	Egress  []oracleEntry `json:"egress,omitzero"`
}

type oracleEntry struct {
	From  []oraclePeer `json:"from,omitzero"`
	To    []oraclePeer `json:"to,omitzero"`
	Ports []string     `json:"ports,omitzero"`
}

type oraclePeer struct {
	Namespace string   `json:"namespace,omitzero"`
	Job       string   `json:"job,omitzero"`
	Group     string   `json:"group,omitzero"`
	CIDR      string   `json:"cidr,omitzero"`
	Except    []string `json:"except,omitzero"`
	Host      bool     `json:"host,omitzero"`
}

// oracleEnd is the host, a container, or else the machine at addr.
type oracleEnd struct {
	host, container       bool
	namespace, job, group string
	addr                  string
}

func (e oracleEnd) args() [][2]string {
	if e.namespace == "" {
		return nil
	}
	return lab.JobArgs(e.namespace, e.job, e.group)
}

var launchSuffix = regexp.MustCompile(`/(periodic|dispatch)-.*`)

func (p oraclePeer) names(e oracleEnd) bool {
	like := func(pattern, name string) bool {
		start, end, wild := strings.Cut(pattern, "*") // no pattern here has two
		return pattern == "" || pattern == name || (wild && len(name) >= len(start+end) && strings.HasPrefix(name, start) && strings.HasSuffix(name, end))
	}
	holds := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(netip.MustParseAddr(e.addr)) }
	switch {
	case p.Host:
		return e.host
	case p.CIDR != "":
		return !e.host && !e.container && holds(p.CIDR) && !slices.ContainsFunc(p.Except, holds)
	}
	return e.namespace != "" && like(p.Namespace, e.namespace) && like(p.Group, e.group) &&
		(like(p.Job, e.job) || like(p.Job, launchSuffix.ReplaceAllString(e.job, "")))
}

func (e oracleEntry) lists(peer oracleEnd, protocol lab.Protocol, port int) bool {
	anyPeer := e.From == nil && e.To == nil
	return (anyPeer || slices.ContainsFunc(slices.Concat(e.From, e.To), func(p oraclePeer) bool { return p.names(peer) })) &&
		(e.Ports == nil || slices.ContainsFunc(e.Ports, func(text string) bool {
			numbers, only, _ := strings.Cut(text, "/")
			bounds := strings.Split(numbers, "-")
			low, _ := strconv.Atoi(bounds[0])
			high, _ := strconv.Atoi(bounds[len(bounds)-1])
			return (only == "" || only == string(protocol)) && low <= port && port <= high
		}))
}

func (p oraclePolicy) allows(from, to oracleEnd, protocol lab.Protocol, port int) bool {
	var limitsOut, listsOut, limitsIn, listsIn, namesIn bool
	for _, r := range p.Rules {
		if r.Egress != nil && r.Select.names(from) {
			limitsOut = true
			listsOut = listsOut || slices.ContainsFunc(r.Egress, func(e oracleEntry) bool { return e.lists(to, protocol, port) })
		}
		if r.Ingress != nil && r.Select.names(to) {
			limitsIn = true
			for _, e := range r.Ingress {
				listsIn = listsIn || e.lists(from, protocol, port)
				namesIn = namesIn || (e.From != nil && e.lists(from, protocol, port))
			}
		}
	}
	refused := p.Isolate && from.namespace != "" && to.namespace != "" && from.namespace != to.namespace && !namesIn
	return from.host || ((listsOut || !limitsOut) && (listsIn || !limitsIn) && !refused)
}

func (p oraclePolicy) String() string {
	text, err := json.Marshal(p)
	if err != nil {
		return fmt.Sprint(err)
	}
	return string(text)
}

func oneAtRandom[T any](random *rand.Rand, values ...T) T { return values[random.IntN(len(values))] }

// listAtRandom returns a list of up to most values, which is not nil.
func listAtRandom[T any](random *rand.Rand, least, most int, value func() T) []T {
	list := []T{}
	for range least + random.IntN(most-least+1) {
		list = append(list, value())
	}
	return list
}

// randomContainer has no identity one time in eight.
func randomContainer(random *rand.Rand) oracleEnd {
	if random.IntN(8) == 0 {
		return oracleEnd{container: true}
	}
	return oracleEnd{
		container: true, namespace: oneAtRandom(random, "prod", "prod", "ci-1", "ci-2"), group: oneAtRandom(random, "main", "side"),
		job: oneAtRandom(random, "db", "api", "api2", "db/periodic-1700000000", "api/dispatch-1700000000-0a1b2c3d"),
	}
}

// randomPolicy has CIDRs that hold the host's and the containers' addresses too. Its
// ports are around lab.Port, and around the host ports from firstOwnPort on.
func randomPolicy(random *rand.Rand, mostRules int) oraclePolicy {
	selector := func() oraclePeer {
		return oraclePeer{
			Namespace: oneAtRandom(random, "prod", "prod", "ci-*", "ci-1", "*"), Job: oneAtRandom(random, "", "db", "api", "api*", "*2"),
			Group: oneAtRandom(random, "", "", "main", "s*e"),
		}
	}
	peer := func() oraclePeer {
		return oneAtRandom(random, selector(), selector(), selector(), selector(), selector(), oraclePeer{Host: true}, oneAtRandom(random,
			oraclePeer{CIDR: "0.0.0.0/0"}, oraclePeer{CIDR: "::/0"}, oraclePeer{CIDR: "10.0.0.0/8"}, oraclePeer{CIDR: "192.0.2.0/24"}, oraclePeer{CIDR: lab.FarV4 + "/32"},
		), oneAtRandom(random,
			oraclePeer{CIDR: "0.0.0.0/0", Except: []string{"198.51.100.0/24", "10.9.0.0/16"}}, oraclePeer{CIDR: "2001:db8::/32", Except: []string{lab.LANV6 + "/128"}},
		))
	}
	entries := func(ingress bool) []oracleEntry {
		if random.IntN(3) == 0 {
			return nil
		}
		return listAtRandom(random, 0, 4, func() (e oracleEntry) {
			if peers := listAtRandom(random, 1, 3, peer); random.IntN(5) == 0 {
				e.From = nil
			} else if ingress {
				e.From = peers
			} else {
				e.To = peers
			}
			if random.IntN(4) != 0 {
				e.Ports = listAtRandom(random, 1, 2, func() string {
					return oneAtRandom(random, "80", "81", "80/tcp", "81/udp", "70-80/udp", "81-90/tcp", "80-81", "9000-9999")
				})
			}
			return e
		})
	}
	return oraclePolicy{Version: 1, Isolate: random.IntN(2) == 0, Unidentified: "allow", Rules: listAtRandom(random, mostRules/2, mostRules, func() oracleRule {
		return oracleRule{selector(), entries(true), entries(false)}
	})}
}
