// Parses the PTX of one kernel that makes no calls. An unknown instruction or operand is an error.
#pragma once

#include <map>
#include <set>

#include "collectives.h"
#include "memory.h"

inline std::vector<std::string> split(const std::string &text, const char *separators) {
  std::vector<std::string> words;
  for (size_t end = 0, start; (start = text.find_first_not_of(separators, end)) != text.npos;) {
    end = text.find_first_of(separators, start);
    words.push_back(text.substr(start, end - start));
  }
  return words;
}

class Parser {
 public:
  Program program;

  explicit Parser(std::string ptx) {
    for (size_t at = 0; (at = ptx.find("//", at)) != ptx.npos;) {
      size_t length = std::min(ptx.find('\n', at), ptx.size()) - at;
      ptx.replace(at, length, length, ' ');
    }
    size_t entry = ptx.find(".entry"), body = ptx.find('{', entry);
    if (body == ptx.npos) throw Fault("no kernel");
    for (auto &line : split(ptx.substr(0, entry), "\n"))
      if (line.find(".shared") != line.npos) declare(line);
    read_header(ptx.substr(entry, body - entry));
    for (auto &statement : split(ptx.substr(body, ptx.rfind('}') - body), ";")) read_statement(statement);
    add_instruction("ret");
    for (auto &[pc, label] : jumps)
      for (auto &target : tables.contains(label) ? tables[label] : std::vector{label})
        program.code[pc].targets.push_back(labels.at(target));
  }

 private:
  static constexpr const char *BLANK = " \t\n", *PUNCTUATION = " \t\n,|{}[]();";
  std::map<std::string, int> operands = {
      {"%tid.x", TID}, {"%ntid.x", NTID}, {"%ctaid.x", CTAID}, {"%nctaid.x", NCTAID}, {"%laneid", LANEID}, {"_", SINK}};
  std::set<std::string> register_names;  // Without their numbers.
  std::map<std::string, int> hidden;     // Registers whose names an inner scope has taken.
  std::map<std::string, int> labels;
  std::map<std::string, std::vector<std::string>> tables;
  std::map<int, std::string> jumps;

  int add_constant(u64 value) {
    program.constants.push_back(value);
    return ~int(program.constants.size() - 1);
  }

  void read_header(const std::string &header) {
    auto words = split(header, PUNCTUATION);
    for (size_t i = 0; i < words.size(); i++) {
      if (words[i] == ".maxntid") program.max_threads = std::stoi(words[i + 1]);
      if (words[i] != ".param") continue;
      program.parameter_bytes.push_back(std::stoi(words[++i].substr(2)) / 8);
      while (words[i][0] == '.' || std::isdigit(words[i][0])) i++;
      operands[words[i]] = add_constant(0);
    }
  }

  // .shared .align 16 .b8 name[bytes], or the same in .local.
  void declare(const std::string &text) {
    auto words = split(text, PUNCTUATION);
    size_t &used = words[0] == ".shared" ? program.shared_bytes : program.local_bytes;
    size_t alignment = std::stoi(words.at(2)), start = (used + alignment - 1) / alignment * alignment;
    operands[words.at(4)] = add_constant(start);
    used = start + std::stoi(words[3].substr(2)) / 8 * (words.size() > 5 ? std::stoi(words[5]) : 1);
  }

  void read_statement(std::string text) {
    std::string label;
    for (size_t colon;; text.erase(0, colon + 1)) {
      size_t start = text.find_first_not_of(" \t\n{}");
      if (text.find('}') < start) close_scope();
      text.erase(0, start);
      if ((colon = text.find(':')) == text.npos) break;
      labels[label = split(text.substr(0, colon), BLANK).at(0)] = program.code.size();
    }
    auto words = split(text, PUNCTUATION);
    if (words.empty() || words[0] == ".pragma") return;
    if (words[0] == ".shared" || words[0] == ".local") return declare(text);
    if (words[0] == ".branchtargets") return tables[label].assign(words.begin() + 1, words.end());
    if (words[0] != ".reg") return add_instruction(text);
    for (size_t i = 2; i < words.size(); i++) {
      register_names.insert(words[i].substr(0, words[i].find('<')));
      if (words[i].ends_with('>')) continue;
      hidden[words[i]] = operand(words[i]);
      operands[words[i]] = program.registers++;
    }
  }

  void close_scope() {
    for (auto &[name, outer] : std::exchange(hidden, {})) operands[name] = outer;
  }

  int operand(const std::string &word) {
    if (auto known = operands.find(word); known != operands.end()) return known->second;
    if (word.starts_with("0f") || word.starts_with("0d"))
      return operands[word] = add_constant(std::stoull(word.substr(2), nullptr, 16));
    if (std::isdigit(word[0]) || word[0] == '-') return operands[word] = add_constant(std::stoull(word, nullptr, 0));
    if (!register_names.contains(word) && !register_names.contains(word.substr(0, word.find_last_not_of("0123456789") + 1)))
      throw Fault("unknown operand " + word);
    return operands[word] = program.registers++;
  }

  void add_instruction(const std::string &text) {
    Instruction in;
    in.text = text;
    auto words = split(text, PUNCTUATION);
    if (words[0][0] == '@') {
      in.guard_negated = words[0][1] == '!';
      in.guard = operand(words[0].substr(1 + in.guard_negated));
      words.erase(words.begin());
    }
    Opcode op{split(words[0], ".")};
    if (op.name() == "bra" || op.name() == "brx") {
      jumps[program.code.size()] = words.back();
      words.pop_back();
    }
    if (op.name() == "call" || words.size() > 1 + std::size(in.operands)) throw Fault("cannot run " + text);
    for (size_t i = 1; i < words.size(); i++) {
      size_t plus = words[i].find('+');
      if (plus != text.npos) in.offset = std::stoll(words[i].substr(plus + 1));
      in.operands[in.count++] = operand(words[i].substr(0, plus));
    }
    if (!(in.run = decode(op, in))) throw Fault("cannot run " + text);
    program.code.push_back(in);
  }

  static Handler decode(const Opcode &op, Instruction &in) {
    auto is = [&](auto... names) { return ((op.name() == names) || ...); };
    if (is("bra", "brx", "ret", "exit")) {
      in.flow = is("bra", "brx") ? Flow::branch : Flow::exit;
      return nothing;
    }
    if (is("membar", "fence")) return nothing;  // Memory here is sequentially consistent.
    if (is("trap")) return [](Warp &, const Instruction &, u32) { throw Fault("trap"); };
    if (is("ld", "st", "atom", "cvta")) return decode_memory(op, in);
    if (is("bar", "shfl", "vote", "match")) return decode_collective(op, in);
    return decode_arithmetic(op, in);
  }
};
