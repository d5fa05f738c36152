package integration

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"os"
	"testing"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
)

// A change of a service writes only its difference, and neither ADD nor DEL reads the services.
func TestServicesOnTheFastPath(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps", builtin, dualStack, servicesKey, lab.DebugKeys)
		agent := h.StartAgent()
		n.Add(h.Container("first"))
		c := h.Container("web", 8080)
		h.Eventually(func() error { return inOrder(h) })
		h.TakesFastPath("ADD", func() { n.Add(c) })
		agent.Terminate()

		file, err := os.OpenFile(lab.DebugLog, os.O_WRONLY|os.O_APPEND, 0o600)
		h.Must(err)
		log := slog.New(slog.NewTextHandler(file, &slog.HandlerOptions{Level: slog.LevelDebug}))
		handle := func() *reconcile.Host {
			return reconcile.NewHost(reconcile.Features{services.Feature{}}, config.DefaultOptions, log, os.Environ(), os.Stderr)
		}
		_, err = handle().Update(t.Context())
		h.Must(err)

		random := rand.New(rand.NewPCG(*walkSeed, 0))
		for step := range 25 {
			s := randomService(random)
			put := services.PutShards{Head: services.Head{Revision: uint32(step + 1)}, Shards: map[services.Shard][]catalog.Service{}}
			put.Shards[services.ShardOf(s.Name)] = []catalog.Service{s}[:min(1, random.IntN(5))]
			h.TakesFastPath(fmt.Sprint("step ", step), func() {
				_, err := handle().Update(t.Context(), put)
				h.Must(err)
			})
			_, out, err := handle().Compare(t.Context())
			h.Must(err)
			if !out.Clean() {
				t.Fatalf("step %d: a full comparison finds %q: %v", step, out.Drift, out.Err())
			}
		}
		h.TakesFastPath("DEL", func() { n.Del(c) })
		h.Must(inOrder(h))

		// Only a thorough comparison reads the maps.
		h.Sh("nft add element inet nomad_cni_services instances_v4 '{ 172.26.128.99 . 0:1 : 192.0.2.99 . 22 }'")
		contains(h, operate(h, "repair"), "elements in nftables table nomad_cni_services")
		lacks(h, h.Rules(), "192.0.2.99 . 22")
	})
}

// randomService returns one of three, with instances in both families and of any number.
func randomService(random *rand.Rand) catalog.Service {
	number := 1 + random.IntN(3)
	var instances []string
	for i := range oracle.OneOf(random, 0, 1, 2, 3, 8, 9, 40) {
		instances = append(instances, withPort(oracle.OneOf(random, lab.FarV4, lab.FarV4, lab.FarV6), 1000+2*i+random.IntN(2)))
	}
	s := serviceAt(fmt.Sprint("service", number), instances...)
	for i := range s.Instances {
		s.Instances[i].State = oracle.OneOf(random, catalog.Ready, catalog.Ready, catalog.NotReady)
	}
	s.Addrs = []netip.Addr{netip.MustParseAddr(fmt.Sprint("172.26.128.", number)), netip.MustParseAddr(fmt.Sprint("fd6e:6f6d:6164:5300::", number))}
	return s
}
