package inquiry

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad"
)

// readers is how many variables are read at once. Nomad allows 100 connections from one address.
const readers = 16

// Asker puts questions to the agents.
type Asker struct {
	Store nomad.Store
	Roll  Roll
	// Patience is how long to wait for the missing nodes after the last that has answered.
	Patience time.Duration
	// GivenUp is what earlier questions have left unanswered. Nobody waits again for a node that was silent then.
	GivenUp []Unanswered
}

// Outcome says who has answered a question.
type Outcome struct {
	// Answered counts the nodes whose answers have been passed on.
	Answered   int
	Unanswered []Unanswered
}

// Ask passes each node's answer to take as it comes in, one call at a time.
func Ask[T any](ctx context.Context, a Asker, q Question[T], take func(Node, T)) (Outcome, error) {
	return Watch(ctx, a, q, take, func(int) bool { return true })
}

// Watch is Ask that goes on until enough returns true as well. That is called after each look at the answers, with the
// number of nodes that are still awaited. take gets a node's later answers to a Follow question too. The outcome
// is valid beside an error.
func Watch[T any](ctx context.Context, a Asker, q Question[T], take func(Node, T), enough func(awaited int) bool) (Outcome, error) {
	r := &round[T]{
		Asker: a, question: q, take: take, call: newRollCall(a.Roll),
		read: map[string]uint64{}, taken: map[string]bool{}, faults: map[string]Unanswered{},
	}
	err := r.run(ctx, enough)
	return r.outcome(), cmp.Or(context.Cause(ctx), err)
}

// round is the state of one question, from asking it to the last answer. Its maps are keyed by the paths of the answers.
type round[T any] struct {
	Asker
	question Question[T]
	take     func(Node, T)
	call     *rollCall

	// asked is the index at which the question was first asked.
	asked uint64
	// read has the index at which each answer was last read.
	read   map[string]uint64
	taken  map[string]bool
	faults map[string]Unanswered
	// lastNews is when a node last answered for the first time.
	lastNews time.Time
}

func (r *round[T]) run(ctx context.Context, enough func(awaited int) bool) (err error) {
	// lull is how long no new node must have answered before the missing ones' records are worth reading.
	const lull = 500 * time.Millisecond
	r.asked, err = pose(ctx, r.Store, r.question.Topic)
	if err != nil {
		return err
	}
	posed := time.Now()
	r.lastNews = posed
	// With nobody on the roll, only time can tell that all have answered.
	hasRoll := len(r.Roll.Clients)+len(r.Roll.Records) > 0
	for pace.Sleep(ctx, r.pause()) {
		if err := r.look(ctx); err != nil {
			return err
		}
		quiet := time.Since(r.lastNews)
		if quiet >= min(lull, r.Patience) {
			if err := r.identifyMissing(ctx); err != nil {
				return err
			}
		}
		awaited := r.call.awaited(r.GivenUp)
		heardAll := (hasRoll && awaited == 0) || quiet >= r.Patience
		if enough(awaited) && heardAll {
			return nil
		}
		if r.question.Follow && time.Since(posed) > questionLife*2/3 {
			posed = time.Now()
			if _, err := pose(ctx, r.Store, r.question.Topic); err != nil {
				return err
			}
		}
	}
	return nil
}

// pause is the time between two looks. It grows with the list that each one costs the servers.
func (r *round[T]) pause() time.Duration {
	return 50*time.Millisecond + time.Duration(len(r.read))*200*time.Microsecond
}

// look reads the answers that are new.
func (r *round[T]) look(ctx context.Context) error {
	indexes, err := r.Store.List(ctx, topicDir(r.question.Topic))
	if err != nil {
		return err
	}
	maps.DeleteFunc(indexes, func(path string, index uint64) bool {
		isFinal := r.taken[path] && !r.question.Follow
		return isFinal || index <= max(r.asked, r.read[path])
	})
	return fetchAll(ctx, slices.Collect(maps.Keys(indexes)), r.Store.Read, r.hear)
}

func (r *round[T]) hear(path string, v nomad.Variable) {
	r.read[path] = v.Index
	if askedAt(v) < r.asked {
		return // The agent had begun before this question.
	}
	answer, err := decode[T](v)
	_, hasFailed := r.faults[path]
	if !r.taken[path] && !hasFailed {
		r.lastNews = time.Now()
		r.call.strike(answer.Node)
	}

	fault := Unanswered{Name: cmp.Or(answer.Node.Name, path), Client: answer.Node.Client}
	switch {
	case err != nil:
		fault.Reason = err.Error()
	case answer.Error != "":
		fault.Reason = "its agent has failed: " + answer.Error
	case answer.Shortened:
		fault.Reason = "it has answered only in part, since a variable has no room for more"
		fallthrough
	default:
		r.taken[path] = true
		r.take(answer.Node, answer.Value)
	}
	delete(r.faults, path)
	if fault.Reason != "" {
		r.faults[path] = fault
	}
}

func (r *round[T]) identifyMissing(ctx context.Context) error {
	identify := func(ctx context.Context, path string) (*Expected, error) {
		at := slices.IndexFunc(r.Roll.Records, func(record Record) bool { return record.Path == path })
		return r.Roll.Records[at].Identify(ctx)
	}
	return fetchAll(ctx, r.call.unidentified(), identify, r.call.identify)
}

func (r *round[T]) outcome() Outcome {
	o := Outcome{Answered: len(r.taken), Unanswered: slices.Collect(maps.Values(r.faults))}
	for _, e := range r.call.missing() {
		o.Unanswered = append(o.Unanswered, Unanswered{Name: e.Name, Client: e.Client, Reason: cmp.Or(e.Mute, silent)})
	}
	for _, path := range r.call.unidentified() {
		o.Unanswered = append(o.Unanswered, Unanswered{Name: path, Reason: silent})
	}
	slices.SortFunc(o.Unanswered, Unanswered.Compare)
	return o
}

// fetchAll fetches several paths at once, and passes each result to use, on the caller's goroutine.
func fetchAll[V any](ctx context.Context, paths []string, fetch func(context.Context, string) (V, error), use func(string, V)) error {
	type result struct {
		path  string
		value V
	}
	results := make(chan result)
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(readers)
	var failure error
	go func() {
		defer close(results)
		for _, path := range paths {
			group.Go(func() error {
				value, err := fetch(ctx, path)
				if err == nil {
					results <- result{path, value}
				}
				return err
			})
		}
		failure = group.Wait()
	}()
	for r := range results {
		use(r.path, r.value)
	}
	return failure
}
