package mesh

import (
	"errors"
	"fmt"
	"sync"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// limitedCallers lets prod/caller reach the job default/api, and prod/named one domain.
const limitedCallers = `{"version": 1, "rules": [
	{"select": {"namespace": "prod", "job": "caller"}, "egress": [{"to": [{"namespace": "default", "job": "api"}], "ports": ["80"]}]},
	{"select": {"namespace": "prod", "job": "named"}, "egress": [{"to": [{"domain": "example.com"}]}]}]}`

// limitsEgressAcrossNodes takes a network with services, whose service "api" leads to a mapped port of node b.
func (f *fixture) limitsEgressAcrossNodes(network *lab.Network, a, b *site.Node, instance *lab.Container) {
	const anyPort = 4711
	f.WritePolicy(limitedCallers)
	a.Run(site.Plugin, "policy", "apply")
	b.Run(site.Plugin, "policy", "apply")
	caller := a.Add(network, a.Container("caller").As("prod/caller"))
	named := a.Add(network, a.Container("named").As("prod/named"))

	outside := site.East.V4(site.Router)
	a.ServeDNS("127.0.0.1:5353",
		"example.com. 5 IN A "+outside, "example.com. 5 IN A "+b.V4(), "example.com. 5 IN AAAA "+b.V6(),
		"example.com. 5 IN A "+instance.IP(), "example.com. 5 IN AAAA "+instance.IP6())
	_, domainErr := named.Resolve("example.com")
	service, serviceErr := named.Resolve("api.default.service.nomad")
	f.Must(errors.Join(domainErr, serviceErr))
	agent.Wait(f.Host, func() error { return caller.ReachAsItself(service[0], anyPort, instance.ID) })
	named.Reaches(outside, lab.Port, f.Name)

	var tries sync.WaitGroup
	for _, addr := range []string{b.V4(), b.V6(), instance.IP(), instance.IP6(), service[0]} {
		tries.Go(func() { named.Misses(addr, lab.Port) })
	}
	tries.Go(func() { named.Misses(b.V4(), instance.Mappings[0].HostPort) })
	tries.Wait()

	for _, c := range []struct{ from, to, want string }{
		{"prod/caller", "api.default.service.nomad", "allowed: prod/caller/main to default/api/main, 80/tcp"},
		{"prod/named", service[0], "denied: prod/named/main to default/api/main, 80/tcp"},
		{"prod/named", "example.com", "allowed: prod/named/main to example.com"},
	} {
		contains(f.T, a.Run(site.Plugin, "policy", "explain", c.from, c.to, fmt.Sprint(anyPort, "/tcp")), c.want)
	}
}
