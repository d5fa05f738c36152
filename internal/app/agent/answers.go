package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/internal/core/answer"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/inquiry"
	"nomad-bridge-cni/internal/nomad/local"
)

// idFile keeps the ID under which this node answers, so that an agent which restarts does not count twice.
const idFile = "/run/" + duty.AgentName + ".id"

// answerDuty answers nomad-bridge, over the ways to Nomad that the operator has set up. It looks for those at each
// interval and after a reload. With none, it sends nothing.
func (a *agent) answerDuty(reloads <-chan struct{}) duty.Duty {
	responders := []inquiry.Responder{answer.OnHost(a.forFeatures(), toolcommand.StatusQuestion, a.status)}
	for _, giver := range reconcile.Implementing[answer.Giver](a.program.Features) {
		responders = append(responders, giver.Answers(a.forFeatures())...)
	}
	return func(ctx context.Context) error {
		var current []nomad.Config
		stop := func() {}
		pace.Runner{Wake: reloads, Period: a.interval}.Run(ctx, func(bool) pace.Next {
			ways := a.waysToNomad()
			if !slices.Equal(ways, current) {
				stop()
				current = ways
				stop = a.startAnswering(ctx, ways, responders)
			}
			return pace.Next{}
		})
		stop()
		return nil
	}
}

// waysToNomad returns those of the features, and then that of the flags.
func (a *agent) waysToNomad() (ways []nomad.Config) {
	where := a.relocate()
	conflists, _ := where.Conflists() // Those that can be read will do.
	for _, source := range reconcile.Implementing[local.Source](a.program.Features) {
		ways = append(ways, source.NomadConfigs(conflists, where)...)
	}
	for _, finder := range reconcile.Implementing[answer.WayFinder](a.program.Features) {
		if way := finder.WayToNomad(a.forFeatures()); way != nil {
			ways = model.Union(ways, *way)
		}
	}
	if a.api != nil {
		ways = model.Union(ways, *a.api)
	}
	return ways
}

// startAnswering listens in each namespace that one of the ways names.
func (a *agent) startAnswering(ctx context.Context, ways []nomad.Config, responders []inquiry.Responder) (stop func()) {
	byNamespace := map[string][]nomad.Config{}
	for _, way := range ways {
		namespace := cmp.Or(way.Namespace, api.DefaultNamespace)
		byNamespace[namespace] = append(byNamespace[namespace], way)
	}
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	for _, ways := range byNamespace {
		self := &identity{agent: a, id: a.answerID()}
		r := &rotation{agent: a, ways: ways}
		server := inquiry.Server{Connect: r.connect, ID: self.id, Self: self.node, Responders: responders, Failed: r.failed}
		running.Go(func() { server.Serve(ctx) })
	}
	return func() {
		cancel()
		running.Wait()
	}
}

func (a *agent) answerID() string {
	id := rand.Text()
	if known, _ := files.ReadRaw(idFile); len(known) == len(id) {
		return string(known)
	}
	a.warn("cannot keep the ID under which this node answers", files.Replace(idFile, []byte(id), 0o600))
	return id
}

// rotation goes on to the next way to Nomad whenever one fails.
type rotation struct {
	agent    *agent
	ways     []nomad.Config
	failures atomic.Uint64
	// told means that the log has heard of a failure.
	told sync.Once
}

func (r *rotation) connect() (*nomad.Client, error) {
	way := r.ways[r.failures.Load()%uint64(len(r.ways))]
	way.Once = true
	if err := way.CheckAddress(); err != nil {
		return nil, err
	}
	return nomad.New(way)
}

// failed logs no warning, since the operator may not use nomad-bridge, which names the node if they do.
func (r *rotation) failed(err error) {
	r.failures.Add(1)
	log := r.agent.log.Debug
	r.told.Do(func() { log = r.agent.log.Info })
	log("cannot answer nomad-bridge for now", "error", cnierr.Message(err))
}

// identity describes this node in its answers. It is safe for concurrent use.
type identity struct {
	agent *agent
	id    string

	mu sync.Mutex
	// client is the ID of Nomad's client here, as it was at the time looked.
	client string
	looked time.Time
}

func (i *identity) node() inquiry.Node {
	n := inquiry.Node{ID: i.id, Release: config.Release, Client: i.clientID()}
	n.Name, _ = os.Hostname() // The name is only for people.
	for _, holder := range reconcile.Implementing[answer.RecordHolder](i.agent.program.Features) {
		n.Records = append(n.Records, holder.OwnRecords(i.agent.index.Store)...)
	}
	return n
}

// clientID spares the answers of one command a walk of /proc each.
func (i *identity) clientID() string {
	const fresh = 10 * time.Second
	i.mu.Lock()
	defer i.mu.Unlock()
	if time.Since(i.looked) > fresh {
		i.client = local.RunningNodeID()
		i.looked = time.Now()
	}
	return i.client
}
