package hosts

import (
	"fmt"
	"strings"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// checkLeastPrivilege takes the example the way of docs/guides/least-privilege.md.
func (x *example) checkLeastPrivilege() {
	router := site.East.V4(site.Router)
	tool := site.Tool{Host: x.Host, Machine: x.nodes[0].Machine, Env: []string{
		"NOMAD_ADDR=http://" + router + ":4646", "NOMAD_TOKEN=" + x.server.Token,
	}}
	push := func(text string) string {
		const file = "/run/lab/pushed.json"
		x.Write(file, text, 0o644)
		return tool.Exits(0, "policy", "push", "--yes", file).String()
	}
	visitAll := func() {
		for _, n := range x.nodes {
			x.Must(x.visit(n))
		}
	}
	x.Serve(lab.Port)
	proxy, web, api, db := x.tasks("proxy", 2)[0], x.tasks("web", 2)[0], x.tasks("api", 2)[0], x.tasks("db", 1)[0]
	outside := fmt.Sprint(router, " ", lab.Port)

	push(`{"version": 1}`)
	visitAll()
	// The shipped policy would not have allowed this one.
	x.expectPaths(api, map[string]bool{outside: true})
	flows := tool.Exits(0, "flows", "shop").String()
	for _, flow := range []string{
		router + " shop/proxy/proxy 8080/tcp", "shop/proxy/proxy shop/web/web 8080/tcp", "shop/web/web shop/api/api 8080/tcp",
		"shop/api/api shop/db/db 5432/tcp", "shop/api/api " + router + " 80/tcp 1 ", "shop/web/web resolver 53/udp",
	} {
		if !strings.Contains(flows, flow) {
			x.T.Errorf("the flow %q is missing from:\n%s", flow, flows)
		}
	}

	suggested := tool.Exits(0, "policy", "suggest").Stdout
	if preview := push(suggested); strings.Contains(preview, "would deny") {
		x.T.Errorf("the suggestion breaks flows that were seen:\n%s\n%s", preview, suggested)
	}
	visitAll()
	toProxy, toWeb, toAPI, toDB := proxy.addr+" 8080", web.addr+" 8080", api.addr+" 8080", db.addr+" 5432"
	x.expectPaths(proxy, map[string]bool{toWeb: true, toAPI: false, toDB: false, outside: false})
	x.expectPaths(web, map[string]bool{toProxy: false, toAPI: true, toDB: false, outside: false})
	x.expectPaths(api, map[string]bool{toProxy: false, toWeb: false, toDB: true, outside: true, router + " 4646": false})
	x.expectPaths(db, map[string]bool{toProxy: false, toWeb: false, toAPI: false, outside: false})
}

// expectPaths tries some servers at once, each given by its address and port, and expects them to be open or closed.
func (x *example) expectPaths(from task, open map[string]bool) {
	x.T.Helper()
	var script strings.Builder
	for server, isOpen := range open {
		seconds := map[bool]int{true: 20, false: 1}[isOpen]
		fmt.Fprintf(&script, "(echo GET /health HTTP/1.0; echo; sleep 0.3) | nc -w %d %s | grep -q . && echo '[%[2]s]' &\n", seconds, server)
	}
	answered, err := from.try(script.String() + "wait")
	x.Must(err)
	for server, want := range open {
		if got := strings.Contains(answered, "["+server+"]"); got != want {
			x.T.Errorf("from %s, that %s answers is %t:\n%s", from.container, server, got, answered)
		}
	}
}
