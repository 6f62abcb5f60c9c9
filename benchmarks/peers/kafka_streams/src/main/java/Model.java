import java.util.Arrays;

/** The whitepaper's rule, on one flat array: weights, performance, coherence and the number of labels learned. */
final class Model {
    static final int COUNT = 6;
    private static final int PERFORMANCE = COUNT, COHERENCE = 2 * COUNT, LEARNED = 3 * COUNT;

    static double[] fresh() {
        double[] model = new double[LEARNED + 1];
        Arrays.fill(model, 0, PERFORMANCE, 1.0 / COUNT);
        Arrays.fill(model, COHERENCE, LEARNED, 0.5);
        return model;
    }

    static double blend(double[] model, double[] answers) {
        double sum = 0;
        for (int i = 0; i < COUNT; i++) sum += model[i] * answers[i];
        return sum;
    }

    static void learn(double[] model, double[] answers, double label) {
        int alarmed = 0;
        for (double answer : answers) alarmed += answer > 0.5 ? 1 : 0;
        for (int i = 0; i < COUNT; i++) {
            double error = answers[i] - label;
            int allies = (answers[i] > 0.5 ? alarmed : COUNT - alarmed) - 1;
            model[PERFORMANCE + i] = 0.9 * model[PERFORMANCE + i] - 0.1 * error * error;
            model[COHERENCE + i] = 0.85 * model[COHERENCE + i] + 0.15 * allies / (COUNT - 1);
            model[i] = 0;
        }
        addScores(model, PERFORMANCE, 3.5);
        addScores(model, COHERENCE, 1.5);
        for (int i = 0; i < COUNT; i++) model[i] = Math.exp(model[i]);
        double least = 0.05 * totalWeight(model);
        for (int i = 0; i < COUNT; i++) model[i] = Math.max(model[i], least);
        double total = totalWeight(model);
        for (int i = 0; i < COUNT; i++) model[i] /= total;
        model[LEARNED]++;
    }

    /** Stretches the values at `start` to run from 0 to 1, and adds them, scaled, to the weights' slots. */
    private static void addScores(double[] model, int start, double scale) {
        double least = Double.POSITIVE_INFINITY, most = Double.NEGATIVE_INFINITY;
        for (int i = start; i < start + COUNT; i++) {
            least = Math.min(least, model[i]);
            most = Math.max(most, model[i]);
        }
        double width = most - least;
        for (int i = 0; i < COUNT; i++) {
            model[i] += scale * (width < 1e-8 ? 0.5 : (model[start + i] - least) / (width + 1e-8));
        }
    }

    private static double totalWeight(double[] model) {
        double total = 0;
        for (int i = 0; i < COUNT; i++) total += model[i];
        return total;
    }
}
