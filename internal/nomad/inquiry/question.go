package inquiry

import (
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"time"

	"nomad-bridge-cni/internal/nomad"
)

const (
	// Dir starts the path of every variable. No network's name begins with an underscore.
	Dir = "nomad-bridge-cni/_tool/"

	questionPath = Dir + "question"
	answersDir   = Dir + "answers/"

	// questionLife is how long a question stands. For so long an agent that starts still answers it, and
	// one that has answered a Follow question tells of changes.
	questionLife = 30 * time.Second
)

// Question is something that agents can be asked. Its answer is a T, sent as JSON. Agents and askers may
// be of different releases, so T may only gain fields.
type Question[T any] struct {
	// Topic is a part of a variable's path.
	Topic string
	// Follow has agents answer again whenever their answer changes. Such an answer must be cheap to make.
	Follow bool
}

// Shortener is an answer that can leave some of itself out, to fit in a variable.
type Shortener[T any] interface {
	// Shorter returns a good deal less, or false if it cannot.
	Shorter() (T, bool)
}

// noQuestions returns the items of a variable that asks nothing. Nomad refuses one with no items.
func noQuestions() map[string]string { return map[string]string{"version": "1"} }

func isRecent(question nomad.Variable) bool {
	return time.Since(time.Unix(0, question.Written)) < questionLife
}

// pose asks about a topic, and returns the index of the variable that does. The topic's item gets a new random
// value. Other topics stay as they are, since some agents may not have seen them yet.
func pose(ctx context.Context, store nomad.Store, topic string) (uint64, error) {
	for {
		v, err := store.Read(ctx, questionPath)
		if err != nil {
			return 0, err
		}
		items := noQuestions()
		// Askers never fill the variable, so what is in a full one is no question.
		if isRecent(v) && nomad.SizeOf(v.Items) < nomad.MaxSize/2 {
			maps.Copy(items, v.Items)
		}
		items[topic] = rand.Text()
		index, err := store.Write(ctx, questionPath, nomad.Variable{Items: items, Index: v.Index})
		if !errors.Is(err, nomad.ErrConflict) {
			return index, err
		}
	}
}
