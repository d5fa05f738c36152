// Package inquiry lets a program anywhere ask a question of every node's agent, through Nomad Variables. It
// knows nothing of what is asked, and builds on every system. Below [Dir] there are:
//
//	question             one item for each topic that has been asked of late
//	answers/TOPIC/NODE   a node's latest answer, which the node removes after a minute
//
// An idle agent holds one blocking read of the question, which any server answers.
//
// A question has a topic and no arguments. So whoever may write that one variable can make the agents answer, and can
// do nothing else. Each agent limits how often it answers. Askers share the answers: an answer says which version of
// the question's variable the agent had seen, and is valid for everyone who had asked by then.
//
// No variable lists the agents. An asker brings a [Roll] of the nodes that it expects: Nomad's clients, and variables
// that stand for nodes. Each answer names its node's client and variables, which takes them off the roll.
//
//	question.go   topics, and the variable in which they are asked
//	reply.go      an answer's variable
//	ask.go        asks, and collects the answers
//	roll.go       tells who has not answered
//	serve.go      the agent's side
//	tidy.go       removes answers
package inquiry
