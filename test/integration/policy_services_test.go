package integration

import (
	"fmt"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestPolicyJudgesAServiceByItsClientAndInstance(t *testing.T) {
	lab.Both(t, func(host *lab.Host) {
		const hostModePort = 9000
		host.Connect()
		host.Serve(hostModePort)
		host.WritePolicy(`{"version": 1, "rules": [
			{"name": "db", "select": {"namespace": "prod", "job": "db"}, "egress": [],
			 "ingress": [{"from": [{"namespace": "prod", "job": "api"}, {"namespace": "prod", "job": "locked"}], "ports": ["80"]}]},
			{"name": "api", "select": {"namespace": "prod", "job": "api"}, "egress": [
				{"to": [{"namespace": "prod", "job": "db"}], "ports": ["80"]}, {"to": [{"host": true}], "ports": ["9000"]}]},
			{"name": "locked", "select": {"namespace": "prod", "job": "locked"}, "egress": [{"to": [{"cidr": "172.26.128.0/18"}]}]}]}`)
		// One backend gets a bridge, and the other none.
		n := host.Network("apps", lab.PolicyKey, servicesKey, dualStack, fmt.Sprint(`"routed": `, host.Firewall == lab.NFTables))
		h := startServedHost(host)
		start := func(job string, hostPorts ...int) *lab.Container {
			return n.Add(h.Container(job, hostPorts...).As("prod/" + job))
		}
		db, api, locked, other := start("db", 8080), start("api"), start("locked"), start("other")
		h.restartWith(
			serviceAt("mapped", withPort(lab.HostV4, 8080)), serviceAt("mapped6", withPort(lab.HostV6, 8080)),
			serviceAt("alloc", withPort(db.IP(), lab.Port)), serviceAt("alloc6", withPort(db.IP6(), lab.Port)),
			serviceAt("host", withPort(lab.HostV4, hostModePort)), serviceAt("far", withPort(lab.FarV4, lab.Port)),
			serviceAt("portless", withPort(lab.FarV4, 0)))

		p := &paths{h: host}
		for _, name := range []string{"mapped", "mapped6", "alloc", "alloc6"} {
			addr := h.addr(name)
			equal(host, "what a job with limited egress gets for "+name, lookUp(host, locked, name), addr)
			p.open(api.Netns, addr, anyPort, "db").open(db.Netns, addr, anyPort, "db").open(h.Netns, addr, anyPort, "db").
				closed(locked.Netns, addr, lab.Port).closed(other.Netns, addr, lab.Port)
		}
		p.open(api.Netns, h.addr("host"), anyPort, h.Name).closed(locked.Netns, h.addr("host"), hostModePort).
			open(other.Netns, h.addr("far"), anyPort, "far").closed(api.Netns, h.addr("far"), lab.Port).try()

		explain := func(from, to string) string { return operate(host, "policy", "explain", from, to, "4711/tcp") }
		for _, to := range []string{"mapped.prod.service.nomad", "Alloc6.prod.service.nomad.", h.addr("mapped6"), h.addr("alloc")} {
			contains(host, explain("prod/api", to), "allowed: prod/api/main to prod/db/main, 80/tcp", ".prod.service.nomad leads there")
			contains(host, explain("prod/other", to), "denied: prod/other/main to prod/db/main, 80/tcp", `ingress: not listed by rule "db"`)
		}
		contains(host, explain("prod/locked", h.addr("alloc")), "denied: ", `egress:  not listed by rule "locked"`)
		contains(host, explain("prod/api", "host.prod.service.nomad"), "allowed: prod/api/main to host, 9000/tcp")
		contains(host, explain("prod/api", "far.prod.service.nomad"), "denied: prod/api/main to "+lab.FarV4+", 80/tcp")
		tryOperate(host, "policy", "explain", "prod/api", "none.prod.service.nomad", "80").exits(2, "no service")
		tryOperate(host, "policy", "explain", "prod/api", "portless.prod.service.nomad", "80").exits(2, "no instance")
		tryOperate(host, "policy", "explain", "prod/api", h.addr("alloc"), "icmp").exits(2, "only TCP and UDP")
		contains(host, squeezed(operate(host, "policy", "drops")), "prod/other/main at "+other.IP()+" prod/db/main at "+db.IP()+" 80/tcp")

		// A review goes by the instance too.
		listener := listenTCP(host, db, ":6000")
		h.restartWith(serviceAt("stream", withPort(db.IP(), 6000)))
		applyPolicy(host, dbPolicy("api", "other"))
		keptNear, keptFar := linkTo(host, api, h.addr("stream"), anyPort, listener)
		lostNear, lostFar := linkTo(host, other, h.addr("stream"), anyPort, listener)
		applyPolicy(host, dbPolicy("api"))
		equal(host, "the connection that is still allowed", passes(keptNear, keptFar, true) && passes(keptFar, keptNear, true), true)
		equal(host, "the forbidden one", passes(lostFar, lostNear, false) || passes(lostNear, lostFar, false), false)
	})
}
